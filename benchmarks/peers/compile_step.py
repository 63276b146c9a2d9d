"""The lazy peer's loop, with `xlatrain.compile_step` in place of its `sync`."""

from functools import partial

from benchmarks.peers import lazy
from xlatrain import compile_step

train = partial(lazy.train, wrap=partial(compile_step, capture=True))
