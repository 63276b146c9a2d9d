"""Many whole steps as one function: gradients, all-reduce and update, in a loop on the device."""

from dataclasses import dataclass
from functools import partial

import torch

from xlatrain.backends.xla.collectives import optimizer_step
from xlatrain.backends.xla.graph import Graph
from xlatrain.backends.xla.loops import scan
from xlatrain.recipe.schema import Recipe
from xlatrain.training.layout import Groups, Layout, State
from xlatrain.trees import Named, Tree, map_tensors


@dataclass(frozen=True)
class FusedSteps:
    """`gradients` is `Forward.gradients` traced, and `update` is `Update`."""

    gradients: Graph
    update: Graph
    layout: Layout
    reduce_dtype: torch.dtype | None
    unroll: bool = False
    one_row: bool = False

    def __call__(
        self, state: State, batches: Tree, extras: Tree, table: Tree, window: torch.Tensor
    ) -> tuple[State, Tree]:
        groups = self.layout.unpack(state)
        step = partial(self._step, table)
        groups, results = scan(step, groups, (batches, extras), window, self.unroll, self.one_row)
        return self.layout.pack(groups), results

    def _step(self, table: Tree, groups: Groups, row: Tree) -> tuple[Groups, Tree]:
        batches, extras = row

        def accumulate(carry: Tree, round_: Tree) -> tuple[Tree, Tree]:
            (buffers, total), (batch, seed) = carry, round_
            model = {"weights": groups["weights"], "buffers": buffers}
            changed, result = self.gradients(model, batch, table, extras["step"], seed=seed)
            return (changed["buffers"], add(total, result.pop("gradients"))), result

        def update(mean: Tree) -> tuple[Groups, Tree]:
            arguments = mean["gradients"], mean["sums"]["loss"][1], extras["scheduled"]
            changed, _ = self.update(of_optimizer(groups), *arguments, seed=extras["shared_seed"])
            return changed, mean["sums"]

        zeros = map_tensors(torch.zeros_like, gradient_shapes(self.gradients))
        rounds = batches, extras["seeds"]
        (buffers, total), results = scan(accumulate, (groups["buffers"], zeros), rounds)
        sums = map_tensors(lambda column: column.sum(0), results["sums"])
        changed, sums = optimizer_step(to_reduce(total, sums, self.reduce_dtype), update)
        return groups | changed | {"buffers": buffers}, {
            "sums": sums,
            "bad_indices": results["bad_indices"],
        }


def gradient_shapes(gradients: Graph) -> Named:
    """A placeholder for each parameter that the step uses."""
    return gradients.result_placeholders()[1]["gradients"]


def reduce_dtype_of(recipe: Recipe) -> torch.dtype | None:
    """None leaves each gradient in its own type."""
    return torch.bfloat16 if recipe.reduce_dtype == "bf16" else None


def to_reduce(gradients: Named, sums: Named, dtype: torch.dtype | None) -> Tree:
    """The metrics ride in the gradients' all-reduce."""
    return {"gradients": map_tensors(lambda g: g.to(dtype or g.dtype), gradients), "sums": sums}


def of_model(state: Tree) -> Tree:
    return {"weights": state["weights"], "buffers": state["buffers"]}


def of_optimizer(state: Tree) -> Tree:
    return {"weights": state["weights"], "slots": state["slots"]}


def add(first: Named, second: Named) -> Named:
    return first | second | {name: first[name] + second[name] for name in first if name in second}
