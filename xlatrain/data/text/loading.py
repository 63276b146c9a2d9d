"""The `text` data set: a user's files, tokenised for the recipe's model."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xlatrain.data.fetch.files import Report
from xlatrain.data.holdout import hold_out
from xlatrain.data.splits import Splits
from xlatrain.data.text.encoding import Encoder
from xlatrain.data.text.textfiles import find_files, is_plain, read_records
from xlatrain.data.text.tokens import IGNORED, Bucket, Example, Tokens, pack
from xlatrain.errors import InputError
from xlatrain.hf.library import load_tokenizer
from xlatrain.hf.models import CAUSAL_LM, CLASSIFIER, SEQ2SEQ, padding_id, read_config, task_of
from xlatrain.models.building import users_model
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Data, Model
from xlatrain.recipe.values import shown

DEFAULT_LENGTH = 128
_LINES_AT_ONCE = 1000
_FIELDS = {
    SEQ2SEQ: ((2,), "a text and a target"),
    CAUSAL_LM: ((1, 2), "a text, or a prompt and a target"),
    CLASSIFIER: ((2, 3), "one or two texts and a label"),
}


def load_text(section: Data, model: Model, seed: int, progress: Report, notice: Report) -> Splits:
    files = [file for file in find_files(section.root) if file]
    task, config = _task_and_config(model)
    fields = _fields(section, task, files)
    buckets = _buckets(section, task, config)
    if (source := section.tokenizer or config.name_or_path) == "":
        raise InputError("The model comes with no tokenizer. Set data.tokenizer.")
    tokenizer = load_tokenizer(source)
    if task == CLASSIFIER and len(fields) == 3 and "token_type_ids" in tokenizer("a", "b"):
        buckets = [bucket | {"token_type_ids": bucket["input_ids"]} for bucket in buckets]

    encode = Encoder(task, tokenizer, fields, {} if section.pack else buckets[-1])
    parts: list[Any] = []
    labels: list[int | str] = []
    for file in files:
        parts.append([])
        records = read_records(file)
        while group := list(itertools.islice(records, _LINES_AT_ONCE)):
            parts[-1] += encode(group)
            labels += [record.label(fields[-1]) for record in group if task == CLASSIFIER]
            progress(f"Tokenising {file}: {len(parts[-1]):,} examples")
    examples = list(itertools.chain(*parts))
    if encode.cut:
        notice(
            f"{encode.cut:,} of {len(examples):,} examples were too long, and were cut. To keep "
            f"them whole, raise data.max_length{_other_remedy(task)}."
        )
    _refuse_unfit(examples, task, config)
    if len(set(map(type, labels))) > 1:
        name = next(label for label in labels if isinstance(label, str))
        notice(f"Labels mix numbers with names, such as {shown(name)}. Each is taken as a class.")
    classes, count = _number_labels(examples, labels, config) if labels else (None, None)

    def dataset(part: Any) -> Tokens:
        rows = pack(list(part), buckets[-1]["input_ids"]) if section.pack else list(part)
        return Tokens(rows, buckets, padding_id(config))

    held = hold_out(Splits(*parts), section.val_fraction, seed)
    val = None if held.val is None else dataset(held.val)
    return Splits(dataset(held.train), val, classes, num_classes=count, tokenizer=tokenizer)


def example_batch(section: Data, model: Model, batch_size: int) -> dict[str, torch.Tensor]:
    """A batch in the shapes of the longest bucket, made without the files or a tokenizer."""
    task, config = _task_and_config(model)
    longest = _buckets(section, task, config)[-1]
    lengths = longest | {"attention_mask": longest["input_ids"]}
    shapes = {"labels": (batch_size,)} | {name: (batch_size, n) for name, n in lengths.items()}
    return {name: torch.ones(shape, dtype=torch.int64) for name, shape in shapes.items()}


def _task_and_config(section: Model) -> tuple[str, Any]:
    if not is_builtin(section.name):
        model = users_model(section)
        if task := task_of(model):
            return task, model.config
    elif section.name in _FIELDS:
        return section.name, read_config(section)
    raise InputError(
        "data: text is for Hugging Face's seq2seq, causal and sequence classification models. "
        "For another model, give a data set of your own."
    )


def _fields(section: Data, task: str, files: list[Path]) -> list[str]:
    fields = section.fields or ["text", "label" if task == CLASSIFIER else "target"]
    if task == CAUSAL_LM and not section.fields:
        fields = fields if "target" in next(read_records(files[0])).fields else ["text"]
    counts, wanted = _FIELDS[task]
    if len(fields) not in counts:
        raise InputError(f"data.fields: this model needs {wanted}, not {fields}.")
    for file in filter(is_plain, files):
        if fields != ["text"]:
            raise InputError(f"{file} is plain text, but a line needs {fields}. Use a .jsonl file.")
    return fields


def _buckets(section: Data, task: str, config: Any) -> list[Bucket]:
    if section.max_target_length and task != SEQ2SEQ:
        raise InputError("data.max_target_length is for seq2seq models. Remove it.")
    if section.pack and task != CAUSAL_LM:
        raise InputError("data.pack is for causal models. Remove it.")
    inputs = section.max_length or [DEFAULT_LENGTH]
    targets = section.max_target_length or inputs
    positions = getattr(config, "max_position_embeddings", None)
    for key, lengths in (("max_length", inputs), ("max_target_length", targets)):
        if positions and 0 < positions < lengths[-1]:
            raise InputError(
                f"data.{key} is {lengths[-1]}, but the model has {positions} positions. Lower it."
            )
    if task == CLASSIFIER:
        return [{"input_ids": length} for length in inputs]
    pairs = np.broadcast(inputs, targets)
    return [{"input_ids": int(length), "labels": int(target)} for length, target in pairs]


def _other_remedy(task: str) -> str:
    return {SEQ2SEQ: " or data.max_target_length", CAUSAL_LM: ", or set data.pack"}.get(task, "")


def _refuse_unfit(examples: list[Example], task: str, config: Any) -> None:
    highest = max(ids.max(initial=0) for example in examples for ids in example.values())
    if highest >= (size := config.get_text_config().vocab_size):
        raise InputError(
            f"The tokenizer gave the id {highest}, but the model has {size} tokens. Use the "
            "model's own tokenizer, or raise model.args.vocab_size."
        )
    if task == CAUSAL_LM and all((e["labels"][1:] == IGNORED).all() for e in examples):
        raise InputError("No example has a token left to predict. Raise data.max_length.")


def _number_labels(
    examples: list[Example], labels: list[Any], config: Any
) -> tuple[list[str] | None, int]:
    """Gives each example its class's number. Returns the classes' names, if any, and count."""
    classes = None
    if any(isinstance(label, str) for label in labels):
        names = set(map(str, labels))
        # A head that is already trained on these classes keeps its order.
        known = [config.id2label[number] for number in sorted(config.id2label)]
        classes = known if names <= set(known) else sorted(names)
        numbers = {name: number for number, name in enumerate(classes)}
        labels = [numbers[str(label)] for label in labels]
    if (count := len(classes) if classes else max(labels) + 1) < 2:
        raise InputError("Every example has the same label. A classifier needs two classes.")
    for example, label in zip(examples, labels, strict=True):
        example["labels"] = np.array(label)
    return classes, count
