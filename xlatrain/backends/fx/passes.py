"""Tidying and reading what `make_fx` has recorded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from xlatrain.backends.fx.recorder import geometry, written_by
from xlatrain.trees import Tensors, tensors_in


def tidy(
    module: GraphModule, constants: Mapping[int, tuple[torch.Tensor, torch.Tensor]]
) -> Tensors:
    """Drop what no result needs, and give the constants that have become the last inputs.

    `constants` has each stand-in and its value, by the stand-in's id.
    """
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        node.meta["val"] = getattr(module, str(node.target))
    graph.eliminate_dead_code(has_effect)
    _drop_needless_copies(graph)
    inputs: dict[int, Node] = {}
    anchor = graph.call_function(list)
    next(node for node in graph.nodes if node.op != "placeholder").prepend(anchor)
    for node in list(graph.find_nodes(op="get_attr")):
        key = id(value_of(node))
        if key not in inputs:
            with graph.inserting_before(anchor):
                inputs[key] = graph.placeholder(f"constant_{len(inputs)}")
            inputs[key].meta["val"] = constants[key][0]
        node.replace_all_uses_with(inputs[key])
        graph.erase_node(node)
    graph.erase_node(anchor)
    graph.set_codegen(torch.fx.CodeGen())
    module.recompile()
    return [constants[key][1] for key in inputs]


def depends_on(graph: Graph, traced: Tensors, sources: Tensors) -> bool:
    """Whether a value flows from `sources` to `traced`, in a graph that is still being recorded."""
    reached = memory_of(sources)
    for node in graph.nodes:
        if node.op == "call_function" and reached & memory_of(map_arg(_given(node), value_of)):
            reached |= memory_of(value_of(node)) | writes_of(node)
    return bool(reached & memory_of(traced))


def memory_of(tree: Any) -> set[torch.UntypedStorage]:
    return {t.untyped_storage() for t in tensors_in(tree)}


def writes_of(node: Node) -> set[torch.UntypedStorage]:
    """The memory that it changes in place."""
    if not (isinstance(node.target, OpOverload) and node.target._schema.is_mutable):
        return set()
    return memory_of(written_by(node.target, *map_arg(_given(node), value_of)))


def _given(node: Node) -> Any:
    return node.args, node.kwargs


def has_effect(node: Node) -> bool:
    """An unused draw still moves the generator, and other cores wait for an unused all-reduce.

    An operation that returns nothing is a check, such as that of a matrix's factorization.
    """
    target = node.target
    if not isinstance(target, OpOverload):
        return node.is_impure() or node.meta.get("is_collective", False)
    is_draw = torch.Tag.nondeterministic_seeded in target.tags
    is_check = not target._schema.returns
    return target._schema.is_mutable or is_draw or is_check or target.namespace != "aten"


def _drop_needless_copies(graph: Graph) -> None:
    """A step copies each weight several times in case it is changed, and most copies never are."""
    results = memory_of(map_arg(graph.output_node().args, value_of))
    written_later: set[torch.UntypedStorage] = set()
    for node in reversed(graph.nodes):
        if node.target is torch.ops.aten.clone.default and not node.kwargs:
            (source,) = node.all_input_nodes
            old, new = value_of(source), value_of(node)
            is_needed = memory_of((old, new)) & written_later or memory_of(new) & results
            if not is_needed and geometry(old) == geometry(new):
                node.replace_all_uses_with(source)
                graph.erase_node(node)
        else:
            written_later |= writes_of(node)


def value_of(node: Node) -> Any:
    """The fake tensors that it gave while it was traced."""
    return node.meta.get("val")
