"""Compiling a whole program, loops and all, through TorchTPU's internals.

TorchTPU compiles by running a graph on tensors that only note each operation. `seeded`, `barrier`
and the loops are called during that run.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_tpu._internal import execution_mode
from torch_tpu._internal.compile.compiler import StaticCompiler
from torch_tpu._internal.compile.tpu_torch_compile import (
    ScanDirection,
    build_mlir,
    clear_export_mode_default_device_generators,
    compile_mlir,
    create_scan_op,
    get_device_state_tensor,
    make_export_mode_device_generator,
    parse_mlir_text,
    placeholder,
    serialize_mlir_text,
    set_device_state_tensor,
    set_export_mode_default_device_generator,
)

from xlatrain.backends.fx import collectives
from xlatrain.backends.fx.graph import Graph
from xlatrain.backends.fx.recorder import as_buffer
from xlatrain.trees import Tensors, shapes, tensors_in

# TorchTPU's own `scan` has a fixed length, and each length would be a program that rounds in its
# own way. This calls `body`, whose first argument is the index, until that reaches the first
# argument that the loop does not carry.
_WHILE = """
  func.func @main({parameters}) -> ({types}) {{
    %loop:{count} = stablehlo.while({initial}) : {types}
    cond {{
      %more = stablehlo.compare LT, %v0, {stop} : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    }} do {{
      %next:{count} = func.call @{body}({arguments}) : ({all_types}) -> ({types})
      stablehlo.return {next} : {types}
    }}
    return {results} : {types}
  }}
"""
_ARGUMENT = r"%arg\d+: (tensor<[\w<>]*>)"
_lowers: dict[Any, bool] = {}


def prepare_eager_mode() -> None:
    """Set TorchTPU up for steps that run one operation at a time."""
    execution_mode.enable_cpu_fallback = True  # For the operations that TorchTPU lacks.
    # Or a read after an optimizer's changes in place can wait for ever on the CPU plugin.
    execution_mode.disable_inplace_buffer_donation = True


def can_lower(operation: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether TorchTPU can lower `operation`. It is tried once for each set of dtypes."""
    if operation.is_view or operation.namespace != "aten":
        return True
    key = operation, *(t.dtype for t in tensors_in((args, kwargs)))
    if key not in _lowers:
        with _disable_current_modes(), _noting_operations():
            args, kwargs = tree_map_only(torch.Tensor, _placeholder, (args, kwargs))
            try:
                operation(*args, **kwargs)
                _lowers[key] = True
            except RuntimeError:
                _lowers[key] = False
    return _lowers[key]


def compile_whole(graph: Graph, donated: int) -> Callable[[Tensors], Tensors]:
    def run(*operands: torch.Tensor) -> Tensors:
        # TorchTPU would give equal results one buffer, which could not be donated twice.
        return list(map(_copy, graph.module.forward(*operands)))

    whole = torch.fx.Graph()
    examples = [placeholder(*shape) for shape in graph.input_shapes + shapes(graph.constants)]
    inputs = tuple(whole.placeholder(f"input_{i}") for i in range(len(examples)))
    whole.output(whole.call_function(run, inputs))
    with torch.no_grad(), torch.autocast("tpu", enabled=False):
        executable = StaticCompiler()(
            GraphModule({}, whole), examples, donated_inputs=range(donated), module_name="xlatrain"
        )

    def execute(operands: Tensors) -> Tensors:
        return executable(*operands[:donated], *map(as_buffer, operands[donated:]))

    return execute


def lower_whole(graph: Graph, donated: int) -> str:
    """The StableHLO of the program that `compile_whole` makes, for `compile_text`."""
    examples = [placeholder(*shape) for shape in graph.input_shapes + shapes(graph.constants)]
    with torch.no_grad(), torch.autocast("tpu", enabled=False), _noting_operations() as generator:
        arguments = [*examples, get_device_state_tensor(generator)]
        results = graph.module.forward(*(tensor.clone() for tensor in examples))
        module = serialize_mlir_text(build_mlir(list(map(_copy, results)), arguments))
    before, main, rest = module.partition("func.func @main(")
    if donated:
        rest = re.sub(_ARGUMENT, r"\g<0> {jax.buffer_donor = true}", rest, count=donated)
    return re.sub(r"module @\S+", "module @xlatrain", before, count=1) + main + rest


def compile_text(module: str) -> Any:
    return compile_mlir(parse_mlir_text(module))


@contextmanager
def seeded(seed: torch.Tensor) -> Iterator[None]:
    """The generator's state is a seed and a count of draws, so a program can compute it."""
    generator = torch.tpu.default_generators[seed.device.index]  # type: ignore[attr-defined]
    state = get_device_state_tensor(generator)
    set_device_state_tensor(generator, torch.stack([seed, torch.zeros_like(seed)]).to(torch.uint64))
    try:
        yield
    finally:
        set_device_state_tensor(generator, state)


def barrier(*tensors: torch.Tensor) -> Tensors:
    return list(map(_copy, torch.ops.tpu._optimization_barrier(list(map(_copy, tensors)))))


def while_loop(
    body: Graph,
    bounds: torch.Tensor,
    carry: Tensors,
    results: Tensors,
    columns: Tensors,
    constants: Tensors,
) -> Tensors:
    if body.has_collective:
        # All have the same bounds. TorchTPU assigns a program's chips by the collectives that it
        # sees, and it does not look inside a loop.
        (bounds,) = collectives.all_reduce([bounds], "max")
    groups = [bounds[0]], carry, results, [bounds[1]], columns, constants
    inner = [[placeholder(*shape) for shape in shapes(group)] for group in groups]
    (index,), carried, stacked, _, rows, fixed = ([t.clone() for t in group] for group in inner)
    place = index.view(1).long()
    row = [_row(column, index) for column in rows]
    outputs = body.module.forward(*carried, *row, *fixed)
    pairs = zip(stacked, outputs[len(carry) :], strict=True)
    written = [column.index_copy(0, place, value[None]) for column, value in pairs]
    changed = [index + 1, *outputs[: len(carry)], *written]
    return _loop(tree_leaves(groups), tree_leaves(inner), changed)


def repeat_while(body: Graph, carry: Tensors, fixed: Tensors) -> Tensors:
    """The loop's index is 0 for as long as the first of `carry` is true, and it stops at 1."""
    has_stopped = (~carry[0]).int()
    groups = [has_stopped], carry, [torch.ones_like(has_stopped)], fixed
    inner = [[placeholder(*shape) for shape in shapes(group)] for group in groups]
    outputs = body.module.forward(*(tensor.clone() for tensor in inner[1] + inner[3]))
    return _loop(tree_leaves(groups), tree_leaves(inner), [(~outputs[0]).int(), *outputs])


def _loop(operands: Tensors, placeholders: Tensors, changed: Tensors) -> Tensors:
    """Loop what computes `changed` from `placeholders`, and give the last carry.

    Both `operands` and `placeholders` are (index, *carry, stop, *fixed).
    """
    module = build_mlir(list(map(_copy, changed)), placeholders)
    text = _looped(serialize_mlir_text(module), len(changed))
    inputs = list(map(_copy, operands))
    first, (stop, *fixed) = inputs[: len(changed)], inputs[len(changed) :]
    # A scan of one step is how a module gets into the program. XLA removes that outer loop.
    return create_scan_op(
        inits=first,
        inputs=[stop[None], *fixed],
        body_module=parse_mlir_text(text),
        scan_direction=ScanDirection.kForward,
        dummy_ys=[],
        num_scan_inputs=1,
    )[1:]


def _row(column: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    if column.numel() == 0:
        return column[0]
    corner = [index, *[torch.zeros_like(index)] * (column.ndim - 1)]
    return _copy(torch.ops.tpu._dynamic_slice(column, corner, [1, *column.shape[1:]])[0])


def _looped(module: str, count: int) -> str:
    """Make a module's `main` the body of a loop, which carries its first `count` arguments."""
    signature = next(line for line in module.splitlines() if "func.func @main(" in line)
    types = re.findall(_ARGUMENT, signature)
    given, carried = [f"%a{i}" for i in range(len(types))], [f"%v{i}" for i in range(count)]
    name = f"body_{hashlib.sha256(module.encode()).hexdigest()[:16]}"
    main = _WHILE.format(
        body=name,
        count=count,
        parameters=", ".join(map("{}: {}".format, given, types)),
        initial=", ".join(map("{} = {}".format, carried, given)),
        arguments=", ".join(carried + given[count:]),
        stop=given[count],
        types=", ".join(types[:count]),
        all_types=", ".join(types),
        next=", ".join(f"%next#{i}" for i in range(count)),
        results=", ".join(f"%loop#{i}" for i in range(count)),
    )
    return module.replace("  func.func @main(", f"{main}  func.func private @{name}(", 1)


@contextmanager
def _noting_operations() -> Iterator[torch.Generator]:
    """As while TorchTPU compiles: no operation runs, and the real generator is left alone."""
    generator = torch.tpu.default_generators[torch.accelerator.current_device_index()]  # type: ignore[attr-defined]
    set_export_mode_default_device_generator(make_export_mode_device_generator(generator))
    try:
        with execution_mode.set_eager_mode(execution_mode.EagerMode._INTERNAL_COMPILE_FX_GRAPH):
            yield generator
    finally:
        clear_export_mode_default_device_generators()


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    return placeholder(like.shape, like.dtype).clone()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
