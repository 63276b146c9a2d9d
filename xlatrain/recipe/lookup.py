"""Finds the object that a "module:attribute" reference names."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xlatrain.errors import InputError

if TYPE_CHECKING:
    from xlatrain.recipe.schema import Recipe


def is_builtin(reference: object) -> bool:
    """Whether it is a plain name, and neither `module:attribute` nor a Python object."""
    return isinstance(reference, str) and ":" not in reference


def suggest(word: str, choices: Iterable[str]) -> str:
    """A "Did you mean" sentence with a leading space, or nothing if no choice is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def extend_import_path(recipe: "Recipe") -> None:
    """Put the recipe's `import_paths`, then the working folder, first on Python's path."""
    folders = dict.fromkeys([*recipe.import_paths, str(Path.cwd())])
    sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
    importlib.invalidate_caches()  # A notebook may have written the module a moment ago.


def resolve(reference: object) -> Any:
    """Import what "module:attribute.attribute" names. Anything but text is returned as it is."""
    if not isinstance(reference, str):
        return reference
    check_form(reference)
    owner, _, attributes = reference.partition(":")
    found = _import(owner, reference)
    for attribute in attributes.split("."):
        try:
            found = getattr(found, attribute)
        except AttributeError as error:
            if error.name != attribute:  # Raised by the user's own code.
                raise
            file = getattr(found, "__file__", None)
            hint = suggest(attribute, (name for name in dir(found) if not name.startswith("__")))
            where = f"{owner} ({file})" if file else owner
            raise InputError(f"'{reference}': {where} has no '{attribute}'.{hint}") from None
        owner += f".{attribute}"
    return found


def check_form(reference: str) -> None:
    module, _, attributes = reference.partition(":")
    # A file such as 01-net.py imports by name, though no import statement could spell it.
    is_module = all(part and "/" not in part for part in module.split("."))
    if not is_module or module.endswith(".py") or not attributes.replace(".", "_").isidentifier():
        raise InputError(
            f"{reference[:100]!r} is not of the form module:attribute, "
            "such as 'nets.small:Net' for Net in nets/small.py."
        )


def _import(module: str, reference: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = error.name or ""
        if not f"{module}.".startswith(f"{missing}."):  # The user's module imports what is missing.
            raise
    package = missing.rpartition(".")[0]
    folders = getattr(sys.modules[package], "__path__", []) if package else sys.path
    siblings = {found.name for found in pkgutil.iter_modules(folders)}
    # pkgutil leaves out packages with no __init__.py.
    siblings |= {path.name for folder in folders for path in Path(folder).glob("[!._]*/")}
    hint = suggest(missing, (f"{package}.{name}".lstrip(".") for name in siblings))
    hint = hint or " Install it, or put it beside the recipe or in the working folder."
    raise InputError(f"'{reference}': there is no module '{missing}'.{hint}")
