"""How each parameter is split, from a recipe's `parallel` and `sharding`."""

from collections.abc import Mapping, Sequence

from xlatrain.errors import InputError
from xlatrain.patterns import matching
from xlatrain.sharding.mesh import DATA, Mesh, Spec

Shapes = Mapping[str, Sequence[int]]


def specs_by_rule(shapes: Shapes, rules: Mapping[str, Sequence[str | None]]) -> dict[str, Spec]:
    """The first rule that matches decides. A bias takes as much of it as it has dimensions."""
    specs: dict[str, Spec] = {}
    for pattern, axes in rules.items():
        names = matching(shapes, [pattern], "sharding")
        if len(axes) > (most := max(len(shapes[name]) for name in names)):
            raise InputError(
                f"sharding: '{pattern}' gives {len(axes)} axes, but its parameters, such as "
                f"{names[0]}, have at most {most} dimension{'s' * (most != 1)}."
            )
        for name in names:
            padded = (*axes, *[None] * len(shapes[name]))
            specs.setdefault(name, padded[: len(shapes[name])])
    return specs


def fully_sharded(shape: Sequence[int], spec: Spec, mesh: Mesh) -> Spec:
    """`spec`, with `data` on the free dimension that it pads least, and then the longest.

    Vectors are left whole: they are a thousandth of a model, and each would cost an all-gather.
    """
    parts = mesh.size(DATA)
    free = [i for i, axis in enumerate(spec) if axis is None and shape[i] > 1]
    if DATA in spec or len(shape) < 2 or not free:
        return spec
    best = min(free, key=lambda i: (-shape[i] % parts / shape[i], -shape[i]))
    return (*spec[:best], DATA, *spec[best + 1 :])
