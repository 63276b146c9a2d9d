"""How a back end's own kernel tells `remat` that it counts as a matrix product."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Protocol

from xlatrain.trees import Tensors


class ProductKeeper(Protocol):
    def once(self, compute: Callable[[], Tensors], kind: Hashable) -> Tensors:
        """Call `compute` in a module's first run, and give the same results in its second."""


# Set while a module runs under `remat_keeps: products`.
product_keeper: ContextVar[ProductKeeper | None] = ContextVar("product_keeper", default=None)


def kept_as_product(compute: Callable[[], Tensors], kind: Hashable = None) -> Tensors:
    """Call a kernel whose results `remat_keeps: products` should keep, such as attention's.

    For use in an autograd function's `forward`: no gradient passes through it. `kind` tells apart
    the calls that one line of the model makes.
    """
    products = product_keeper.get()
    return products.once(compute, kind) if products else compute()
