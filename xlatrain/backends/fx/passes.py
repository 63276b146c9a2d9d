"""Tidying what `make_fx` has recorded."""

from collections.abc import Mapping

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from xlatrain.backends.fx.recorder import geometry, written_by
from xlatrain.trees import Tensors


def tidy(
    module: GraphModule, constants: Mapping[int, tuple[torch.Tensor, torch.Tensor]]
) -> Tensors:
    """Drop what no result needs, and give the constants that have become the last inputs.

    `constants` has each stand-in and its value, by the stand-in's id.
    """
    graph = module.graph
    graph.eliminate_dead_code(_has_effect)
    _drop_needless_copies(graph)
    inputs: dict[int, Node] = {}
    anchor = graph.call_function(list)
    next(node for node in graph.nodes if node.op != "placeholder").prepend(anchor)
    for node in list(graph.find_nodes(op="get_attr")):
        key = id(getattr(module, str(node.target)))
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


def _has_effect(node: Node) -> bool:
    """An unused draw still moves the generator, and other cores wait for an unused all-reduce."""
    target = node.target
    if not isinstance(target, OpOverload):
        return node.is_impure() or node.meta.get("is_collective", False)
    is_draw = torch.Tag.nondeterministic_seeded in target.tags
    return target._schema.is_mutable or is_draw or target.namespace != "aten"


def _drop_needless_copies(graph: Graph) -> None:
    """A step copies each weight several times in case it is changed, and most copies never are."""
    results = {_value(node).untyped_storage() for node in graph.output_node().all_input_nodes}
    written_later = set()
    for node in reversed(graph.nodes):
        if node.target is torch.ops.aten.clone.default and not node.kwargs:
            (source,) = node.all_input_nodes
            old, new = _value(source), _value(node)
            is_shared_safely = not {old.untyped_storage(), new.untyped_storage()} & written_later
            is_result = new.untyped_storage() in results
            if is_shared_safely and not is_result and geometry(old) == geometry(new):
                node.replace_all_uses_with(source)
                graph.erase_node(node)
        elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            written = written_by(node.target, *map_arg((node.args, node.kwargs), _value))
            written_later |= {tensor.untyped_storage() for tensor in written}


def _value(node: Node) -> torch.Tensor:
    """The fake tensor that it gave while it was traced."""
    if node.op == "get_attr":
        return getattr(node.graph.owning_module, str(node.target))
    return node.meta["val"]
