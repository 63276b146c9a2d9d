"""A stand-in for a value that does not exist on the device, which says so when it is used."""

from typing import Any, NoReturn

from xlatrain.errors import InputError


class Unusable:
    __slots__ = ("_why",)

    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return f"Unusable({self._why!r})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Unusable, (self._why,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __eq__(self, other: object) -> bool:
        return self._why == other._why if isinstance(other, Unusable) else self._refuse()

    def __hash__(self) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = (*args, *(kwargs or {}).values())
        inner = (item for value in given if isinstance(value, list | tuple) for item in value)
        next(value for value in (*given, *inner) if isinstance(value, cls))._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputError(self._why)

    __bool__ = __len__ = __iter__ = __getitem__ = __float__ = __index__ = __str__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lt__ = __gt__ = _refuse
