"""PyTorch/XLA as a `Backend`: this module is the object that implements the protocols."""
# ruff: noqa: F401

from xlatrain.backends.xla import intercepting as threaded_cores
from xlatrain.backends.xla import lazy, pod, sharding
from xlatrain.backends.xla.collectives import (
    all_reduce,
    master_print,
    optimizer_step,
    rendezvous,
    route_rendezvous,
)
from xlatrain.backends.xla.compiler import Program as compile
from xlatrain.backends.xla.compiler import get_seed, set_seed, wait
from xlatrain.backends.xla.graph import barrier, depends_on, is_unchanged, roll, trace
from xlatrain.backends.xla.intercepting import without_collectives
from xlatrain.backends.xla.loops import repeat_while, while_loop
from xlatrain.backends.xla.measuring import (
    bytes_on_core,
    compiles,
    device_memory,
    start_profile,
    stop_profile,
)
from xlatrain.backends.xla.runtime import cpu_threads, place, set_matmul_precision, spawn
from xlatrain.backends.xla.transfer import (
    assign,
    bind,
    device,
    download,
    placeholder,
    prefetch,
    tracing_alone,
    upload,
)

gathering = None  # GSPMD adds the collectives.
