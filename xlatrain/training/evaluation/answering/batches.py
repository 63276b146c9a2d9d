"""Finds the prompts and their references in the batches of a data set that came tokenised."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from xlatrain.data.loading.base import BatchSource
from xlatrain.data.sources.text.tokens import IGNORED
from xlatrain.errors import InputError
from xlatrain.hf.wrappers import LABELS, with_masked_labels, without_peft
from xlatrain.training.evaluation.answering.generator import Input
from xlatrain.trees import Named, map_tensors

# Of a model's inputs, those that generating reads, or has no use for.
_KNOWN = ("attention_mask", *LABELS, "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class Example:
    """One row of a batch. Sorting by `place` gives the data's order."""

    place: tuple[int, int, int]
    index: int
    columns: Named

    def refuse(self, problem: str) -> InputError:
        return InputError(f"Example {self.index}: {problem}")

    def padded_ids(self) -> list[int]:
        return self.columns["input_ids"].tolist() if "input_ids" in self.columns else []

    def whole(self, model: Any) -> Input:
        """The model's input, without its padding."""
        given, mask = self.columns[model.main_input_name], self.columns.get("attention_mask")
        if given.is_floating_point():
            return given
        if mask is not None:
            return given[mask.bool()].tolist()
        # As transformers does, unless padding cannot be told from an end token.
        pad, end = model.generation_config.pad_token_id, model.generation_config.eos_token_id
        is_known = pad not in (end if isinstance(end, list) else [end])
        return [token for token in given.tolist() if not (is_known and token == pad)]

    def prompt_and_reference(self, model: Any) -> tuple[Input, list[int]]:
        """A causal model's reference is its last run of labels, and its prompt is all before."""
        columns = with_masked_labels(model, self.columns)
        if (labels := columns.get("labels")) is None:
            raise InputError("eval.generate needs examples with `labels`, to score the answers by.")
        if model.config.is_encoder_decoder:
            return self.whole(model), labels[labels != IGNORED].tolist()
        is_token = columns.get("attention_mask", torch.ones_like(labels)).bool()
        ids, labels = columns["input_ids"][is_token].tolist(), labels[is_token].tolist()
        end = max((n for n, label in enumerate(labels, 1) if label != IGNORED), default=0)
        start = max((n for n, label in enumerate(labels[:end], 1) if label == IGNORED), default=0)
        if not start:
            raise self.refuse(
                f"eval.generate needs a prompt whose labels are {IGNORED}, and then an answer."
            )
        return ids[:start], labels[start:end]


def examples_of(feed: BatchSource, dataset: Any, most: int | None, model: Any) -> Iterator[Example]:
    """This core's examples of `dataset`, as the feed collates them."""
    chunks = feed.in_order(most)
    rows = ((chunk.parts[0], row) for chunk in chunks for row in range(chunk.steps))
    for turn, (part, row) in enumerate(rows):
        batch = map_tensors(lambda column, row=row: column[row, 0], part)  # type: ignore[misc]
        given = batch["examples"] if feed.table is None else dataset[batch["indices"]]
        columns = _columns(given, model)
        for number, index in enumerate(batch["indices"].tolist()):
            mine = {name: column[number] for name, column in columns.items()}
            yield Example((turn, feed.share.ordinal, number), index, mine)


def _columns(batch: Any, model: Any) -> Named:
    main = model.main_input_name
    if not (isinstance(batch, Mapping) and main in batch):
        raise InputError(f"Generating needs examples that are dicts with `{main}`, or text.")
    taken = inspect.signature(without_peft(model).forward).parameters
    tensors = {name: c for name, c in batch.items() if isinstance(c, torch.Tensor) and c.ndim}
    if unread := [name for name in tensors if name in taken and name not in (main, *_KNOWN)]:
        raise InputError(
            f"Generating gives the model only `{main}` and its mask, and would leave out the "
            f"batch's `{unread[0]}`. Give examples without it, one to a row."
        )
    return tensors
