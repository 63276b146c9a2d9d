"""The Python values that a trainer's step can read, which the cores hold copies of."""

import re
import sys
from collections.abc import Collection, Iterator
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from xlatrain.bridge.attributes import NOT_IN_STEP, names_and_strings, names_in_step
from xlatrain.bridge.objective import Models
from xlatrain.compiled.capture.python_state import PLAIN, Entry, PythonState, Slot, changes
from xlatrain.origins import is_installed

_OF_A_MODULE = {"_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks", "training"}
# The script reads the first itself, and the second follows the model's mode.
_UNREAD = {"generation_config", "_kernels_mode", *vars(nn.Module())} - _OF_A_MODULE
_SET_BY_SAVING = ("architectures", "auto_map", "dtype", "transformers_version")
# Each batch brings the first two, and the log stays in the script.
_POSITION = ("global_step", "epoch", "log_history")


class Reach(PythonState):
    """Follows all that the step's methods lead to, and tells what the script has changed since.

    The trainer, its arguments, its state and its callbacks also keep the loop's own accounts, so of
    their attributes only those that the step's code names are followed.
    """

    # As the cores have them.
    _entries: dict[str, Entry]
    _sizes: list[tuple[Any, int]]

    def __init__(self, trainer: Any, models: Models, ignored: Collection[str]) -> None:
        """`ignored` names attributes of the trainer that the cores do not get."""
        tensors = (*models.named_parameters(), *models.named_buffers())
        super().__init__({"trainer": trainer}, {id(tensor): name for name, tensor in tensors})
        self._trainer, self._trained = trainer, set(trainer.model.modules())
        always = {*names_in_step(trainer), *models.held(), "args", "state", "max_grad_norm"}
        # The names in the user's own code. Each may lead to more of that code.
        self._names: set[str] = set()
        while True:
            on_trainer = (always | self._names) - {*ignored, *NOT_IN_STEP}
            self._named = {id(trainer.state): self._names - {*_POSITION}}
            for thing in (trainer, trainer.args, *trainer.callback_handler.callbacks):
                names = on_trainer if thing is trainer or thing is trainer.args else self._names
                self._named |= dict.fromkeys(map(id, (thing, *type(thing).__mro__)), names)
            self._keep(self.look())
            codes = (found.__code__ for found in self.objects if type(found) is FunctionType)
            own = (names_and_strings(code) for code in codes if not is_installed(code.co_filename))
            if (names := self._names.union(*own)) == self._names:
                break
            self._names = names

    def changed(self) -> list[str]:
        """The paths of the values that have changed."""
        if self._is_as_it_was():
            return []
        if not (slots := changes(self._entries, now := self.look())):
            self._keep(now)
        return [slot.path for slot in slots]

    def accept(self, attributes: Collection[str]) -> None:
        """Note that the cores have these attributes of the trainer as they are now."""
        old = {p: e for p, e in self._entries.items() if attribute_in(p) not in attributes}
        new = {p: e for p, e in self.look().items() if attribute_in(p) in attributes}
        self._entries, self._sizes = old | new, []

    def imported(self) -> Iterator[tuple[str | type, str, Any]]:
        """The values in users' modules and classes, which the cores would import as first written.

        Each is given as (the module's name or the class, its own name, the value).
        """
        for entry in self._entries.values():
            holder, key, value = entry.slot.holder, entry.slot.key, entry.value
            # A copy of a bare `object` would not be the one that it marks.
            if isinstance(value, ModuleType) or type(value) is object or value is self._trainer:
                continue
            if isinstance(holder, type):
                if key in self._names and not issubclass(holder, Enum):
                    yield holder, key, value
            elif (name := _module_of(holder)) and getattr(value, "__name__", None) != key:
                yield name, key, value

    def _keep(self, entries: dict[str, Entry]) -> None:
        # A new key has no entry that could change, so the sizes of dicts are kept too.
        dicts = [o if isinstance(o, dict) else getattr(o, "__dict__", {}) for o in self.objects]
        dicts += [o._modules for o in self.objects if isinstance(o, nn.Module)]
        self._entries, self._sizes = entries, [(holder, len(holder)) for holder in dicts]
        others = (e for e in entries.values() if not isinstance(e.value, (dict, *PLAIN)))
        self._changing_in_place = [entry for entry in others if entry.mark != id(entry.value)]

    def _is_as_it_was(self) -> bool:
        """A quick test for every step. Where it fails, a look decides."""
        if not self._sizes or any(len(holder) != size for holder, size in self._sizes):
            return False
        assigned = [e for e in self._entries.values() if e.slot.get() is not e.value]
        return not any(entry.changed() for entry in assigned + self._changing_in_place)

    def _parts(self, path: str, value: Any) -> Iterator[Slot | tuple[str, Any]]:
        if isinstance(value, PreTrainedTokenizerBase | ProcessorMixin):  # Collating changes them.
            return
        for part in super()._parts(path, value):
            own_path = part.path if isinstance(part, Slot) else part[0]
            if own_path == path or self._may_be_read(value, own_path.rpartition(".")[2]):
                yield part

    def _may_be_read(self, owner: Any, name: str) -> bool:
        if id(owner) in self._named:
            return name in self._named[id(owner)]
        if isinstance(owner, nn.Module):  # The trainer sets its model's mode before each use.
            return name not in _UNREAD and not (name == "training" and owner in self._trained)
        return not (isinstance(owner, PreTrainedConfig) and name in _SET_BY_SAVING)


def attribute_in(path: object) -> str | None:
    """The attribute of the trainer that a path leads through, if any."""
    found = isinstance(path, str) and re.match(r"trainer\.(\w+)", path)
    return found[1] if found else None


def _module_of(holder: Any) -> str | None:
    """The name of the module with these globals. A script's own are sent with its functions."""
    name = holder.get("__name__") if type(holder) is dict else None
    is_module = isinstance(name, str) and getattr(sys.modules.get(name), "__dict__", None) is holder
    return name if is_module and name != "__main__" else None
