"""Imports run one way through the package, those inside functions too."""

import ast
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "xlatrain"
# Each part may import only those that come after it.
LAYERS = [
    *("__main__", "__init__", "cli", "commands", "trainer", "bridge", "jobs"),
    *("callbacks", "rewards"),
    *("planning", "doctor"),
    "launcher",
    "training",
    "generation",
    *("data", "models", "optim", "hf"),
    *("reporting", "launching", "worker"),
    "runs",
    *("compiled", "backends"),
    *("sharding", "tpu", "recipe"),
    *("seeding", "patterns", "trees", "origins", "pickling", "errors"),
]
# What the compiled step, as a library, knows nothing of.
TRAINERS_OWN = {"recipe", "worker", "data"}


def imports():
    """Each module's path in the package, with each dotted name that it imports."""
    for file in sorted(PACKAGE.rglob("*.py")):
        module = file.relative_to(PACKAGE).with_suffix("")
        package = ".".join(file.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def imported_layers():
    """Each module, with each layer that it imports."""
    found = {
        (module, name.split(".")[1]) for module, name in imports() if name.startswith("xlatrain.")
    }
    return sorted((module, layer if layer in LAYERS else "__init__") for module, layer in found)


def test_each_part_has_one_layer():
    parts = {file.relative_to(PACKAGE).with_suffix("").parts[0] for file in PACKAGE.rglob("*.py")}
    assert sorted(LAYERS) == sorted(parts)


def test_imports_run_down_the_layers():
    upward = [
        f"{module} imports {layer}"
        for module, layer in imported_layers()
        if LAYERS.index(layer) < LAYERS.index(module.parts[0])
    ]
    assert upward == []


def test_the_compiled_step_knows_no_recipe_worker_or_data():
    known = [
        f"{module} imports {layer}"
        for module, layer in imported_layers()
        if module.parts[0] == "compiled" and layer in TRAINERS_OWN
    ]
    assert known == []


def test_only_the_xla_back_end_imports_torch_xla():
    importers = {
        module.parts[:2] for module, name in imports() if name.split(".")[0] == "torch_xla"
    }
    assert importers == {("backends", "xla")}


def test_shared_code_imports_no_one_runtime():
    runtimes = {"xla", "fx", "torch_tpu"}

    def is_shared(module):
        layer, *inside = module.parts
        return layer == "compiled" or (
            layer == "backends" and inside[0] not in {*runtimes, "__init__"}
        )

    prefixes = tuple(f"xlatrain.backends.{runtime}." for runtime in runtimes)
    named = [
        f"{module} imports {name}"
        for module, name in imports()
        if is_shared(module) and f"{name}.".startswith(prefixes)
    ]
    assert named == []
