"""Which of a model's modules are in training mode, and which in evaluation mode."""

import torch
from torch import nn

from xlatrain.errors import first_few
from xlatrain.patterns import matching

# Each module with its `training` flag, parents first.
Modes = list[tuple[nn.Module, bool]]

# Frozen layers of these kinds are alike in both modes, and are not worth a mention.
_MODELESS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_NAMED = 4


def modes_of(*roots: nn.Module) -> Modes:
    return [(module, module.training) for root in roots for module in root.modules()]


def restore_modes(modes: Modes) -> None:
    """Restore each module's mode through `train()`, which a module may override."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


def set_training_modes(model: nn.Module, keep_eval: list[str]) -> list[str]:
    """Put `model` in training mode, and give lines that say what stayed out and what changed.

    What `keep_eval` names stays in evaluation mode. So does a part that arrives in that mode with
    all its parameters frozen, such as a teacher.
    """
    modules = dict(model.named_modules())
    arrived = [name for name, module in modules.items() if not module.training]
    frozen = [name for name in arrived if name and _is_frozen(modules[name])]
    named = matching(filter(None, modules), keep_eval, "model.keep_eval", "module")
    model.train()
    kept = _outermost([name for name in modules if name in {*frozen, *named}])
    for name in kept:
        modules[name].eval()

    lines = []
    if shown := [name for name in kept if type(modules[name]) not in _MODELESS]:
        lines.append(f"Kept in evaluation mode: {_listed(shown)}.")
    if switched := _outermost([name for name in arrived if modules[name].training]):
        lines.append(
            f"Switched from evaluation to training mode: {_listed(switched)}. To keep a part as "
            "it came, name it in model.keep_eval."
        )
    return lines


def _is_frozen(module: nn.Module) -> bool:
    return {weight.requires_grad for weight in module.parameters()} == {False}


def _outermost(names: list[str]) -> list[str]:
    """`names` come parents first, and the whole model's is empty."""
    chosen: list[str] = []
    for name in names:
        if not (chosen and (not chosen[-1] or name.startswith(f"{chosen[-1]}."))):
            chosen.append(name)
    return chosen


def _listed(names: list[str]) -> str:
    return first_few([name or "the whole model" for name in names], _MOST_NAMED)


def run_on_zeros(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Run a model once on the CPU, without changing what it has learned, or its modes."""
    modes = modes_of(model)
    with torch.no_grad():
        model.eval()(torch.zeros(1, *input_shape))
        restore_modes(modes)
