"""Imports follow the package table in docs/architecture.md, those inside functions too."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "xlatrain"
# These two stand above the table.
ENTRIES = ["__main__", "__init__"]


def layers():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.partition("| Package | Job |\n")[2].partition("\n\n")[0]
    first_column = " ".join(row.split("|")[1] for row in table.splitlines())
    return ENTRIES + re.findall(r"`(\w+)(?:/|\.py)`", first_column)


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports():
    """Each file, with each dotted name that it imports."""
    for file in sorted(PACKAGE.rglob("*.py")):
        package = ".".join(file.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((file, f"{module}.{alias.name}") for alias in node.names)


def test_the_table_names_each_part_once():
    assert sorted(layers()) == sorted({layer_of(file) for file in PACKAGE.rglob("*.py")})


def test_imports_run_down_the_table():
    depth = {layer: number for number, layer in enumerate(layers())}
    upward = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file, name in imports()
        if name.startswith("xlatrain.") and depth.get(name.split(".")[1], 0) < depth[layer_of(file)]
    ]
    assert upward == []


def test_only_xla_imports_torch_xla():
    importers = {layer_of(file) for file, name in imports() if name.split(".")[0] == "torch_xla"}
    assert importers == {"xla"}
