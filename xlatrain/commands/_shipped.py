"""The recipes that come with the package."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from xlatrain.errors import InputError
from xlatrain.recipe.lookup import suggest
from xlatrain.recipe.reading import read_file

_PACKAGE = Path(__file__).parents[1]
# Where setup.py installs them. A checkout, and so an editable install, has them at its top.
_INSTALLED = _PACKAGE / "recipe" / "shipped"
_FOLDER = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "recipes"


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def describe(recipe: Path) -> str:
    """The first sentence of its opening comment."""
    comment = recipe.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    return comment.partition(". ")[0].removesuffix(".")


def copy(names: Sequence[str], folder: Path) -> list[Path]:
    """Copies nothing unless all can be copied. A file that is already the same is no obstacle."""
    sources = (file for name in names for file in _with_modules(_find(name)))
    contents = {folder / source.name: source.read_bytes() for source in sources}
    try:
        present = [target for target in contents if target.exists()]
        if changed := [str(file) for file in present if file.read_bytes() != contents[file]]:
            raise InputError(
                f"Nothing was copied, as that would overwrite {', '.join(changed)}. "
                "Choose another folder with --to."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for target in contents.keys() - present:
            with target.open("xb") as file:
                file.write(contents[target])
    except OSError as error:
        raise InputError(
            f"Cannot copy to {error.filename or folder}: {error.strerror}. "
            "Choose another folder with --to."
        ) from None
    return list(contents)


def _find(name: str) -> Path:
    recipes = shipped()
    if recipe := recipes.get(name.removesuffix(".yaml")):
        return recipe
    hint = suggest(name, recipes) or f" The recipes are {', '.join(recipes)}."
    raise InputError(f"No recipe named '{name}' comes with xlatrain.{hint}")


def _with_modules(recipe: Path) -> list[Path]:
    named = set(_modules_named(read_file(recipe)[0]))
    return [recipe, *(file for file in sorted(_FOLDER.glob("*.py")) if file.stem in named)]


def _modules_named(value: object) -> Iterator[str]:
    if isinstance(value, str) and ":" in value:
        yield value.partition(":")[0]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _modules_named(item)
