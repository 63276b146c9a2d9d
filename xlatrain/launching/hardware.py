"""Which cores a run gets."""

from xlatrain.errors import InputError
from xlatrain.launching.job import Hardware
from xlatrain.recipe.schema import Recipe
from xlatrain.tpu.chips import Chip


def choose_hardware(recipe: Recipe, chips: list[Chip]) -> Hardware:
    if recipe.device == "cpu" or (recipe.device == "auto" and not chips):
        return Hardware("cpu", 1 if recipe.cores == "auto" else recipe.cores)
    if not chips:
        raise InputError(
            "device is tpu, but this machine has no TPU. In Colab or Kaggle, choose a TPU "
            "runtime. To rehearse on the CPU, set device: cpu."
        )
    available = sum(chip.cores for chip in chips)
    if recipe.cores == 1:
        return Hardware("tpu", 1, one_of_many=True)
    if recipe.cores not in ("auto", available):
        raise InputError(
            f"cores is {recipe.cores}, but this TPU host offers all of its cores ({available}) or "
            "one. Set cores: auto, or device: cpu to rehearse on the CPU."
        )
    # One chip with one core needs no topology, and its host may not describe one.
    return Hardware("tpu", available, one_of_many=available == 1)


def batch_size_per_core(recipe: Recipe, cores: int) -> int:
    if recipe.global_batch_size is None:
        assert recipe.batch_size is not None
        return recipe.batch_size
    size, rest = divmod(recipe.global_batch_size, cores * recipe.accumulate)
    if rest:
        nearest = max(size, 1) * cores * recipe.accumulate
        raise InputError(
            f"global_batch_size {recipe.global_batch_size} does not divide among {cores} cores "
            f"with accumulate {recipe.accumulate}. Use a multiple, such as {nearest}."
        )
    return size
