"""`compile_step`: a user's own step, replayed over their live modules and optimizers."""
