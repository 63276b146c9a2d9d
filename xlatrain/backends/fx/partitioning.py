"""Rewriting a graph that gathers all of its shards at its start, so that it needs little memory.

No rewrite changes a result, beyond rounding. An operation that none knows gets whole tensors.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx import Node

from xlatrain.backends.fx import collectives
from xlatrain.backends.fx.graph import Graph
from xlatrain.backends.fx.passes import has_effect, memory_of, value_of, writes_of
from xlatrain.backends.fx.sharding import gather, own_shard, reduce, scatter
from xlatrain.trees import Tensors

aten = torch.ops.aten
Barrier = Callable[..., Tensors]

_ALIASES = {aten.detach, aten.alias}
_COPIES = {aten.clone, aten._to_copy}
# These are elementwise too, but lack PyTorch's tag.
_UNTAGGED = {aten.copy_, aten.fill_, aten.zero_, aten.zeros_like, aten.ones_like, aten.full_like}
# A weight is gathered anew once so many others have been used since. A loop reuses its few.
_RECENT_WEIGHTS = 4


def partitioned(graph: Graph, barrier: Barrier | None) -> Graph:
    """Rewrite `graph` in place. A compiler that merges equal gathers needs a `barrier`."""
    nodes = graph.module.graph
    if not nodes.find_nodes(op="call_function", target=gather):
        return graph
    # Only an update gives back shards of what all cores have, so only there are values alike.
    if splits := nodes.find_nodes(op="call_function", target=own_shard):
        _compute_on_shards(nodes, rank=splits[0].all_input_nodes[1])
    else:
        _scatter_early(nodes)
        _gather_at_each_use(nodes, barrier)
    nodes.eliminate_dead_code(has_effect)
    graph.module.recompile()
    return replace(graph, gathers=True)


def _compute_on_shards(graph: fx.Graph, rank: Node) -> None:
    """Keep elementwise operations and reductions on shards, and gather for any other."""
    stays_whole = _changed_as_a_whole(graph)
    # The nodes that give a shard in place of their traced value, and the dimension that is split.
    dims: dict[Node, int] = {}

    def whole(node: Node) -> Node:
        if node not in dims:
            return node
        options = {"dim": dims[node], "size": value_of(node).shape[dims[node]]}
        return graph.call_function(gather, (node,), options)

    def shard(node: Node, dim: int, ndim: int) -> Node:
        """An operand for a result of `ndim` dimensions, of which `dim` is split."""
        own = dim - ndim + value_of(node).ndim
        if dims.get(node) == own:
            return node
        if own < 0 or value_of(node).shape[own] == 1:  # It is broadcast.
            return whole(node)
        return graph.call_function(own_shard, (whole(node), rank), {"dim": own})

    def dim_of_result(node: Node) -> int | None:
        value = value_of(node)
        if not _is_elementwise(node) or not value.is_contiguous() or memory_of(value) & stays_whole:
            return None
        # A change in place follows its target, and any other result its first operand in shards.
        written, operands = writes_of(node), node.all_input_nodes
        followed = [n for n in operands if not written or memory_of(value_of(n)) & written]
        alike = (dims[n] for n in followed if n in dims and value_of(n).shape == value.shape)
        return next(alike, None)

    for node in list(graph.nodes):
        split = [operand for operand in node.all_input_nodes if operand in dims]
        if node.target is gather and not memory_of(value_of(node)) & stays_whole:
            dims[node] = _option(node, "dim")
            node.target, node.kwargs = aten.alias.default, {}
        elif not split:
            continue
        elif node.target is own_shard and dims[split[0]] == _option(node, "dim"):
            node.target, node.args, node.kwargs = aten.clone.default, node.args[:1], {}
        elif _is_reduction(node) and not _is_padded(split[0], dims[split[0]]):
            node.args = (split[0], dims[split[0]], node.target, *node.args[1:])
            node.target = reduce
        elif (dim := dim_of_result(node)) is None:
            _replace_operands(node, whole)
        else:
            _replace_operands(node, partial(shard, dim=dim, ndim=value_of(node).ndim))
            dims[node] = dim


def _changed_as_a_whole(graph: fx.Graph) -> set[Any]:
    """The memory that is written other than elementwise, or while a view of it exists."""
    viewed: set[Any] = set()
    found: set[Any] = set()
    for node in graph.nodes:
        if node.target is gather:  # Its shard is the graph's input, which must not change.
            viewed |= memory_of(value_of(node))
        elif not _is_elementwise(node):
            viewed |= memory_of(value_of(node)) & _reads_of(node)
        found |= writes_of(node) & viewed if _is_elementwise(node) else writes_of(node)
    return found


def _gather_at_each_use(graph: fx.Graph, barrier: Barrier | None) -> None:
    """Gather a weight where it is used, and again for the backward pass, as FSDP does."""
    written = set().union(*map(writes_of, graph.nodes))
    # Each gather, its views and its copies, with that gather. The `unchanged` equal it.
    sources: dict[Node, Node] = {}
    unchanged: set[Node] = set()
    # For the gathers that were used last, the new nodes that stand for theirs.
    recent: dict[Node, dict[Node, Node]] = {}
    previous: Node | None = None

    def gathered(source: Node, cast: Node | None = None) -> Node:
        shard = source.all_input_nodes[0]
        if barrier and previous:  # It may begin as the previous weight is used, and no sooner.
            shard = _held_until(previous, shard, barrier)
        if cast:
            shard = graph.node_copy(cast, lambda _: shard)
        return graph.node_copy(source, lambda _: shard)

    def remade(node: Node) -> Node:
        if (source := sources.get(node)) is None:
            return node
        recent[source] = made = recent.pop(source, {})
        if node not in made:
            if node is source:
                made[node] = gathered(source)
            elif _narrows(node) and node.all_input_nodes[0] in unchanged:  # Fewer bytes travel.
                made[node] = gathered(source, cast=node)
            else:
                made[node] = graph.node_copy(node, remade)
            made[node].meta = node.meta
        return made[node]

    for node in list(graph.nodes):
        operands, is_fixed = node.all_input_nodes, not memory_of(value_of(node)) & written
        weights = [operand for operand in operands if operand in sources]
        is_derived = _is_view(node) or _kind(node) in _COPIES or node.target is operator.getitem
        if is_fixed and node.target is gather:
            sources[node] = node
            unchanged.add(node)
        elif is_fixed and is_derived and len(weights) == len(operands) == 1:
            sources[node] = sources[weights[0]]
            if weights[0] in unchanged and _kind(node) in {*_ALIASES, aten.clone}:
                unchanged.add(node)
        elif weights:
            others = [n for n in operands if n not in sources and _is_dense(n)]
            _replace_operands(node, remade)
            for stale in list(recent)[:-_RECENT_WEIGHTS]:
                del recent[stale]
            if others and not (_is_view(node) or writes_of(node)):
                node.meta["activation"] = max(others, key=lambda other: value_of(other).numel())
                previous = node


def _held_until(user: Node, shard: Node, barrier: Barrier) -> Node:
    """`shard`, behind a barrier that the activation which `user` reads also passes."""
    graph, activation = user.graph, user.meta["activation"]
    with graph.inserting_before(user):
        both = graph.call_function(barrier, (shard, activation))
        shard, passed = (graph.call_function(operator.getitem, (both, i)) for i in range(2))
    user.replace_input_with(activation, passed)
    user.meta["activation"], passed.meta["val"] = passed, value_of(activation)
    return shard


def _scatter_early(graph: fx.Graph) -> None:
    """Move each gradient's reduce-scatter from the end of the graph to where it is complete."""
    moved: set[Node] = set()
    for node in reversed(graph.nodes):
        is_cheap = _is_elementwise(node) or _is_view(node) or _kind(node) is aten.scalar_tensor
        is_for_moved = bool(node.users) and moved.issuperset(node.users)
        if node.target is scatter or (is_cheap and is_for_moved and not writes_of(node)):
            moved.add(node)
    start = graph.find_nodes(op="placeholder")[-1]
    writers: dict[Any, Node] = {}
    for node in list(graph.nodes):
        writers |= dict.fromkeys(writes_of(node), node)
        if node in moved:
            changes = (writers[memory] for memory in _reads_of(node) & writers.keys())
            awaited = start, *node.all_input_nodes, *changes
            if (last := max(awaited)).next is not node:
                last.append(node)


def _replace_operands(node: Node, replacement: Callable[[Node], Node]) -> None:
    with node.graph.inserting_before(node):
        new = {operand: replacement(operand) for operand in node.all_input_nodes}
    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), new.__getitem__)


def _reads_of(node: Node) -> set[Any]:
    return memory_of(list(map(value_of, node.all_input_nodes)))


def _kind(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _option(node: Node, name: str) -> Any:
    return node.kwargs[name]


def _is_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def _is_dense(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor) and value_of(node).is_contiguous()


def _is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_listed = _kind(node) in _ALIASES | _COPIES | _UNTAGGED or torch.Tag.pointwise in tags
    is_draw = torch.Tag.nondeterministic_seeded in tags
    return is_listed and not is_draw and isinstance(value_of(node), torch.Tensor)


def _is_reduction(node: Node) -> bool:
    """Whether it is a sum, a mean or a 2-norm that DTensor gets right."""
    _, *args = node.args or (None,)
    is_norm = _kind(node) is aten.linalg_vector_norm and args[:1] in ([], [2])
    if not (is_norm or _kind(node) in (aten.sum, aten.mean)) or writes_of(node):
        return False
    # It would add bf16 up in bf16, and take an empty list of dimensions for none of them.
    dtypes = {value_of(each).dtype for each in (node, *node.all_input_nodes)}
    return dtypes <= {torch.float32, torch.float64} and [] not in args


def _is_padded(node: Node, dim: int) -> bool:
    return bool(value_of(node).shape[dim] % collectives.world_size())


def _narrows(node: Node) -> bool:
    """Whether it only casts to a smaller type."""
    if _kind(node) is not aten._to_copy or not _is_dense(node):
        return False
    return bool(value_of(node).itemsize < value_of(node.all_input_nodes[0]).itemsize)
