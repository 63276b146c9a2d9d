"""The benchmark's models in plain JAX. They take the PyTorch models' weights, by name."""

import jax

# GSPMD partitions the twins, as it does xlatrain's programs.
jax.config.update("jax_use_shardy_partitioner", False)
# Or the programs would hold paths, and the cache of plans would miss them.
jax.config.update("jax_traceback_in_locations_limit", 0)
