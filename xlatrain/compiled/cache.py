"""`GraphCache`: the graphs and programs of one function, and whether it may be replayed."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from xlatrain.compiled.capture.checks import Unsafe
from xlatrain.compiled.transforms.attention.choosing import Attention
from xlatrain.errors import InputError

G = TypeVar("G")
T = TypeVar("T")


class GraphCache(Generic[G]):
    """The trainer's and `compile_step`'s cache. Its policy:

    - A new key is captured once and compiled once. Earlier keys keep their programs.
    - If any capture is unsafe, the function is retraced at every later call, with one note.
      `mode` is True to raise instead, False to retrace from the start, or "auto".
    - If the compiler refuses an attention kernel, everything is dropped and built without it.
    - A key beyond `most_graphs` drops everything too. Set that where keys can go out of use.

    `way_out` ends the error that `mode=True` raises.
    """

    def __init__(
        self,
        name: str,
        mode: bool | str,
        way_out: str,
        notice: Callable[[str], None],
        attention: Attention,
        most_graphs: int | None = None,
    ) -> None:
        self.name, self._mode, self.way_out = name, mode, way_out
        self._notice, self._attention, self._most_graphs = notice, attention, most_graphs
        self.graphs: dict[Any, G] = {}
        self.programs: dict[Hashable, Any] = {}
        self._shared: dict[Hashable, Any] = {}
        self._gave_up = mode is False

    @property
    def is_retraced(self) -> bool:
        return self._gave_up

    def find_graph(self, key: Hashable, capture: Callable[[], G | Unsafe]) -> G | None:
        """The graph for `key`, captured if it is new. None if the function is retraced."""
        if not self.is_retraced and key not in self.graphs:
            verdict = capture()
            if isinstance(verdict, Unsafe):
                self.give_up(verdict)
                return None
            if len(self.graphs) == self._most_graphs:
                self.forget()
            self.graphs[key] = verdict
        return None if self.is_retraced else self.graphs[key]

    def find_program(self, key: Hashable, build: Callable[[], T | None]) -> T | None:
        """The program for `key`, built if it is new. None if the function is retraced.

        `build` must take its graph from `find_graph`, as it may be called again without kernels.
        """
        if self.is_retraced:
            return None
        program: T | None = self.programs.get(key)
        if program is None and (program := self.or_without_kernels(build)) is not None:
            self.programs[key] = program
        return program

    def find_shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gave for `key`, even if the function is retraced. It is never dropped.

        For programs whose building takes an all-gather: a core that built one again would hang.
        """
        if key not in self._shared:
            self._shared[key] = build()
        shared: T = self._shared[key]
        return shared

    def or_without_kernels(self, build: Callable[[], T]) -> T:
        """Call `build`, which traces or compiles. If a kernel makes it fail, try again without."""
        return self._attention.or_without_kernels(build, self.forget)

    def give_up(self, unsafe: Unsafe) -> None:
        """Retrace from now on, or raise if `mode` forbids that."""
        if self._mode is True:
            raise InputError(unsafe.refusal(self.name, self.way_out))
        self._notice(unsafe.note(self.name))
        self._gave_up = True
        self.forget()

    def forget(self) -> None:
        self.graphs.clear()
        self.programs.clear()
