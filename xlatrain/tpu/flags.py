"""The TPU compiler's flags, which libtpu reads from `LIBTPU_INIT_ARGS`."""

from collections.abc import Iterable

# Or under SPMD every core would draw the random numbers of the whole global batch.
SPLIT_RANDOM_NUMBERS = "--xla_tpu_spmd_rng_bit_generator_unsafe=true"
# libtpu ends its process at a flag that it does not know, so no other release gets these.
_TUNED_LIBTPU = "0.0.21"
# Gathers a weight whole, and not in a loop over its shards inside its product.
WHOLE_GATHERS = "--xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000"
# Lets one operation use 96 of the chip's 128 MiB of fast memory.
LARGE_TILES = "--xla_tpu_scoped_vmem_limit_kib=98304"


def tuned_flags(generation: str, is_fsdp: bool, libtpu: str | None) -> list[str]:
    """Those that shortened the estimated step on this chip, with this release of libtpu."""
    if libtpu != _TUNED_LIBTPU:
        return []
    if generation == "v5e" and is_fsdp:
        return [WHOLE_GATHERS]
    return [LARGE_TILES] if generation == "v6e" else []


def with_defaults(given: str, defaults: Iterable[str]) -> str:
    """The user's flags, and each default that they do not set."""
    taken = {_name(flag) for flag in given.split()}
    missing = (flag for flag in defaults if _name(flag) not in taken)
    return " ".join([given, *missing]).strip()


def _name(flag: str) -> str:
    """`--noname` turns `--name` off."""
    return flag.lstrip("-").partition("=")[0].removeprefix("no")
