"""The `text` data set: a user's files or rows, tokenised for the recipe's model."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xlatrain.data.classes import check_classes
from xlatrain.data.holdout import hold_out
from xlatrain.data.io import stores
from xlatrain.data.io.files import Report
from xlatrain.data.sources.text import corruption, samples
from xlatrain.data.sources.text.cache import Corpus, cached
from xlatrain.data.sources.text.corruption import Corrupted, Masking, SpanCorruption, SpanSizes
from xlatrain.data.sources.text.encoding import Encoder, tokenizer_digest
from xlatrain.data.sources.text.fields import (
    FIELDS,
    fields_of,
    holds_chats,
    is_corrupted,
    is_formatted,
)
from xlatrain.data.sources.text.in_memory import Table, holds_text, tables
from xlatrain.data.sources.text.packing import PackedApart
from xlatrain.data.sources.text.preferences import Pairs
from xlatrain.data.sources.text.special_tokens import SpecialTokens, known_word
from xlatrain.data.sources.text.textfiles import Record, find_files, is_plain
from xlatrain.data.sources.text.tokenising import Form, Source, examples_in, records_in, tokenise
from xlatrain.data.sources.text.tokens import Bucket, Packed, Rows, Selected, Tokens
from xlatrain.data.splits import Arrays, Splits
from xlatrain.errors import InputError, StrictWarning
from xlatrain.hf import wrappers
from xlatrain.hf.library import load_tokenizer
from xlatrain.hf.models import (
    CAUSAL_LM,
    CLASSIFIER,
    MASKED_LM,
    SEQ2SEQ,
    TOKEN_CLASSIFIER,
    padding_id,
    read_config,
    task_of,
)
from xlatrain.hf.packing import why_not_apart
from xlatrain.hf.vocabulary import first_spare_id, size_needed
from xlatrain.models.building import users_model
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Data, Model

DEFAULT_LENGTH = 128


def load_text(
    section: Data,
    model: Model,
    seed: int,
    progress: Report,
    notice: Report,
    given: list[Table] | None = None,
) -> Splits:
    """Read `data.root`, or else the `given` splits."""
    sources, place, contents = _sources(section, given)
    task, config = task_and_config(model)
    first = next(records_in(sources[0][0]))
    fields = fields_of(section, task, first)
    _refuse_plain_files(sources, task, fields)
    buckets = _buckets(section, task, config)
    if (source := section.tokenizer or config.name_or_path) == "":
        raise InputError("The model comes with no tokenizer. Set data.tokenizer.")
    tokenizer = load_tokenizer(source)
    buckets = _with_segments(buckets, task, fields, tokenizer)
    corrupt = _corruption(section, task, buckets[-1], tokenizer)

    is_chat = task == CAUSAL_LM and holds_chats(section, fields, first)
    has_prompts = is_chat or len(fields) > 1
    is_in_format = task == CAUSAL_LM and is_formatted(fields, first, SpecialTokens(tokenizer))
    is_chat, was_chat = is_chat and not is_in_format, is_chat and is_in_format
    pack = "apart" if section.pack and (has_prompts or is_in_format) else section.pack
    if pack == "apart" and (problem := why_not_apart(config)):
        notice(StrictWarning(problem))
        pack = False

    # Packed, an answer must stay in the row of its prompt. A lone text may be split.
    longest = {} if corrupt or (pack and not has_prompts) else buckets[-1]
    form = Form(task, fields, bool(section.fields), is_chat, was_chat, section.preferences, longest)
    rules = [tokenizer_digest(tokenizer), tokenizer.chat_template, tokenizer.special_tokens_map]
    read = partial(tokenise, sources, form, tokenizer, progress)
    corpus, facts = cached([place, asdict(form), rules], contents, read, progress)
    _tell_and_check(facts, section, task, notice)
    highest_id = max(facts["highest_id"], corrupt.highest_id if corrupt else 0)
    vocab_size = size_needed(config, tokenizer, highest_id)
    if section.tokenizer and not vocab_size:
        _warn_of_frozen_tokens(model, config, highest_id, notice)
    is_untemplated = task == CAUSAL_LM and has_prompts and not (is_chat or is_in_format)
    if is_untemplated and tokenizer.chat_template:
        notice("The tokenizer's chat template is not used. To use it, set data.chat: true.")
    if task == CAUSAL_LM:
        corpus.setdefault("labels", corpus["input_ids"])
    classes, numbers = _number_labels(facts["labels"], config) if facts["labels"] else (None, None)

    def dataset(rows: Rows) -> Tokens | Corrupted | PackedApart | Pairs:
        if corrupt:
            return _corrupted(Packed(corpus, rows, corrupt.raw_length), corrupt)
        if section.preferences:
            both = Selected(corpus, range(2 * sum(facts["counts"])))
            return Pairs(Tokens(both, buckets, padding_id(config)), rows)
        if pack == "apart":
            return PackedApart(corpus, rows, buckets[-1]["input_ids"], padding_id(config))
        if pack:
            return Tokens(
                Packed(corpus, rows, buckets[-1]["input_ids"]), buckets, padding_id(config)
            )
        selected = Selected(corpus, rows, numbers, are_tags=task == TOKEN_CLASSIFIER)
        return Tokens(selected, buckets, padding_id(config))

    rows, is_held = _rows(corpus, facts, section, seed, is_stratified=task == CLASSIFIER)
    train, *val = map(dataset, rows)
    count = numbers and (len(classes) if classes else max(numbers) + 1)
    are_records = not (pack or corrupt or facts["left_out"])
    val_records = None
    if val and form.has_answers and not form.are_pairs:
        # A validation file is read without going through the training data.
        first_row = sum(facts["counts"][:-1])
        val_records = len(rows[1]), partial(_val_records, sources[-1:], form, rows[1], first_row)
    return Splits(
        train,
        val[0] if val else None,
        classes,
        num_classes=count or None,
        is_held_out=is_held,
        val_ids=np.flatnonzero(is_held) if is_held is not None and are_records else None,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        prompt_format=form.prompt_format(),
        val_records=val_records,
    )


def text_among(splits: list[Any], section: Data, model: Model) -> list[Table] | None:
    """A user's own splits, if they are text that nothing else would tokenise for a causal model."""
    if section.collate_fn is not None or not holds_text(splits[0], section.fields):
        return None
    if is_builtin(model.name):
        return tables(splits) if model.name == CAUSAL_LM else None
    module = users_model(model, classes_in_data=2)
    # A module of the user's own may tokenise for itself.
    is_ours = wrappers.is_plain(module) or section.tokenizer is not None
    is_text_model = getattr(wrappers.hf_model_in(module), "main_input_name", "") == "input_ids"
    return tables(splits) if is_ours and is_text_model and task_of(module) == CAUSAL_LM else None


def load_texts(texts: Sequence[Any], section: Data, model: Model) -> Tokens:
    """New examples for a classifier: records, strings, or pairs of strings."""
    task, config = task_and_config(model)
    if task != CLASSIFIER:
        raise InputError(
            "predict reads text only for a classifier of whole texts. To write text, use generate. "
            "To tag, load the run's folder with transformers' from_pretrained."
        )
    first = texts[0] if isinstance(texts[0], Record) else Record("The inputs", 0, {})
    fields = fields_of(section, task, first)
    tokenizer = load_tokenizer(section.tokenizer or config.name_or_path)
    buckets = _with_segments(_buckets(section, task, config), task, fields, tokenizer)

    def record(number: int, text: Any) -> Record:
        if isinstance(text, Record):
            if text.warning:
                text.refuse(text.warning)
            is_line = is_plain(text.path)
            return replace(text, fields={fields[0]: text.fields["text"]}) if is_line else text
        parts = [text] if isinstance(text, str) else text
        return Record("The inputs", number, dict(zip(fields, parts, strict=False)), "item")

    columns = Encoder(task, tokenizer, fields, buckets[-1])(
        [*map(record, itertools.count(), texts)]
    )
    rows = zip(*columns.values(), strict=True)
    examples: Any = [dict(zip(columns, map(np.array, row), strict=True)) for row in rows]
    return Tokens(examples, buckets, padding_id(config))


def example_batch(section: Data, model: Model, batch_size: int) -> dict[str, torch.Tensor]:
    """A batch in the shapes of the longest bucket, made without tokenising."""
    task, config = task_and_config(model)
    longest = _buckets(section, task, config)[-1]
    lengths = longest | {"attention_mask": longest["input_ids"]}
    shapes: dict[str, tuple[int, ...]]
    shapes = {"labels": (batch_size,)} | {name: (batch_size, n) for name, n in lengths.items()}
    if section.preferences:
        shapes = {name: (batch_size, 2, *shape[1:]) for name, shape in shapes.items()}
    if section.pack == "apart" or (section.pack and _has_prompts_on_disk(section, task)):
        shapes["position_ids"] = shapes.pop("attention_mask")
    return {name: torch.ones(shape, dtype=torch.int64) for name, shape in shapes.items()}


def is_packed(section: Data, model: Model) -> bool:
    """Whether the rows are text end to end, and not one for each record."""
    return bool(section.pack) or is_corrupted(section, task_and_config(model)[0])


def _sources(section: Data, given: list[Table] | None) -> tuple[list[list[Source]], Any, Any]:
    """Each split's sources; and for the cache, where they are and what they hold."""
    if given:
        return [[table] for table in given], [table.digest() for table in given], None
    files = find_files(root := samples.located(section.root))
    return [list(split) for split in files], stores.absolute(root), files


def _refuse_plain_files(sources: list[list[Source]], task: str, fields: list[str]) -> None:
    for file in itertools.chain(*sources):
        if isinstance(file, str) and is_plain(file) and fields != ["text"]:
            remedy = ", or set data.corruption to pre-train on it" * (task == SEQ2SEQ)
            raise InputError(
                f"{stores.shown(file)} is plain text, but a line needs {fields}. Use a .jsonl "
                f"file{remedy}."
            )


def _has_prompts_on_disk(section: Data, task: str) -> bool:
    if not Path(samples.located(section.root)).exists():
        return section.chat or len(section.fields) > 1
    first = next(records_in(_sources(section, None)[0][0][0]))
    fields = fields_of(section, task, first)
    return len(fields) > 1 or holds_chats(section, fields, first)


def _val_records(
    sources: list[list[Source]], form: Form, rows: Rows, first_row: int, indices: list[int]
) -> list[Record]:
    """`sources` start at `first_row` of the corpus, of which `rows` are the validation set."""
    return examples_in(sources, form, [int(rows[index]) - first_row for index in indices])


def _rows(
    corpus: Corpus, facts: dict[str, Any], section: Data, seed: int, is_stratified: bool
) -> tuple[list[Rows], np.ndarray | None]:
    """Which of the corpus's examples train and which validate; and `Splits.is_held_out`."""
    edges = itertools.pairwise([0, *itertools.accumulate(facts["counts"])])
    parts: list[Rows] = [range(*pair) for pair in edges]
    if not (section.val_fraction or section.folds):
        return parts, None
    numbered: list[Any] = [Arrays((torch.arange(part[0], part[-1] + 1),)) for part in parts]
    if section.folds and is_stratified:  # Folds are stratified by a second column.
        labels = corpus["labels"].ids[: len(numbered[0])].astype(np.int64)
        numbered[0] = Arrays((*numbered[0].columns, torch.from_numpy(labels)))
    held: Any = hold_out(Splits(*numbered), section, seed)
    return [split.columns[0].numpy() for split in (held.train, held.val)], held.is_held_out


def _span_sizes(section: Data) -> SpanSizes:
    assert section.corruption
    length = (section.max_length or [DEFAULT_LENGTH])[-1]
    span_length = section.span_length or corruption.DEFAULT_SPAN_LENGTH
    return SpanSizes.filling(length, section.corruption, span_length)


def _corruption(
    section: Data, task: str, lengths: Bucket, tokenizer: Any
) -> Masking | SpanCorruption | None:
    if task == MASKED_LM:
        share = section.corruption or corruption.DEFAULT_SHARE
        return Masking(lengths["input_ids"], share, tokenizer)
    return SpanCorruption(_span_sizes(section), lengths, tokenizer) if section.corruption else None


def _corrupted(rows: Packed, corrupt: Masking | SpanCorruption) -> Corrupted:
    if not rows.full_rows:
        raise InputError(
            f"A split has less text than the {corrupt.raw_length} tokens that make one row. Add "
            "text, or lower data.max_length."
        )
    return Corrupted(rows, corrupt)


def task_and_config(section: Model) -> tuple[str, Any]:
    if not is_builtin(section.name):
        model = users_model(section)
        if task := task_of(model):
            return task, wrappers.hf_model_in(model).config
    elif section.name in FIELDS:
        return section.name, read_config(section)
    raise InputError(
        "data: text is for Hugging Face's seq2seq, causal, masked and classification "
        "models. For another model, give a data set of your own."
    )


def _buckets(section: Data, task: str, config: Any) -> list[Bucket]:
    if section.max_target_length and task != SEQ2SEQ:
        raise InputError("data.max_target_length is for seq2seq models. Remove it.")
    if section.pack and task != CAUSAL_LM:
        raise InputError("data.pack is for causal models. Remove it.")
    if section.corruption is not None and (
        task not in (SEQ2SEQ, MASKED_LM) or not section.corruption
    ):
        raise InputError("data.corruption is a share above 0, for seq2seq and masked models.")
    if section.span_length and not (task == SEQ2SEQ and section.corruption):
        raise InputError("data.span_length is for a seq2seq model with data.corruption. Remove it.")
    inputs = section.max_length or [DEFAULT_LENGTH]
    targets = section.max_target_length or inputs
    if is_corrupted(section, task) and (inputs[1:] or targets[1:]):
        raise InputError("Corrupted rows are full, and need no buckets. Give one data.max_length.")
    if task == SEQ2SEQ and section.corruption:
        needed = _span_sizes(section).targets
        targets = section.max_target_length or [needed]
        if targets[0] < needed:
            raise InputError(
                f"data.max_target_length is {targets[0]}, but the hidden spans take {needed} "
                "tokens. Raise it, or leave it out."
            )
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


def _with_segments(
    buckets: list[Bucket], task: str, fields: list[str], tokenizer: Any
) -> list[Bucket]:
    """A pair of texts also gets the ids that tell them apart, if the tokenizer has any."""
    is_pair = task == CLASSIFIER and len(fields) == 3
    if is_pair and "token_type_ids" in tokenizer(*[known_word(tokenizer)] * 2):
        return [bucket | {"token_type_ids": bucket["input_ids"]} for bucket in buckets]
    return buckets


def _tell_and_check(facts: dict[str, Any], section: Data, task: str, notice: Report) -> None:
    total = sum(facts["counts"])
    if not all(facts["counts"]):
        raise InputError("Every example of a split is marked as not to be learned. Check the data.")
    if facts["warning"]:
        notice(StrictWarning(facts["warning"]))
    if facts["left_out"]:
        notice(
            f"{facts['left_out']:,} of {total + facts['left_out']:,} examples are marked as not to "
            "be learned, and are left out."
        )
    if facts["cut"]:
        other = " or data.max_target_length" * (task == SEQ2SEQ)
        # A classifier keeps its label. Any other model loses some.
        if not section.max_length and task != CLASSIFIER:
            notice(
                StrictWarning(
                    f"{facts['cut']:,} of {total:,} examples are longer than the default of "
                    f"{DEFAULT_LENGTH} tokens, and would lose their end. Set data.max_length: to "
                    f"more, to keep them whole, or to {DEFAULT_LENGTH}, to cut them."
                )
            )
        else:
            notice(
                f"{facts['cut']:,} of {total:,} examples were too long, and were cut. "
                f"To keep them whole, raise data.max_length{other}."
            )
    if task == CAUSAL_LM and facts["unlabelled"] == total:
        raise InputError("No example has a token left to predict. Raise data.max_length.")
    if task == CAUSAL_LM and facts["unlabelled"]:
        what = "no token that differs in the two answers" if section.preferences else "no label"
        notice(
            f"{facts['unlabelled']:,} of {total:,} examples have {what} within data.max_length, "
            "and teach nothing."
        )
    check_classes([*map(str, facts["labels"])], notice)


def _warn_of_frozen_tokens(model: Model, config: Any, highest_id: int, notice: Report) -> None:
    """Added tokens that fit the embeddings' spare rows do not make them grow."""
    if not model.lora or any(re.search("emb|wte|shared", name) for name in model.lora.targets):
        return
    if highest_id >= (first_spare_id(config) or highest_id + 1):
        problem = "The text has added tokens, whose embeddings are untrained and would stay frozen."
        targets = "[all-linear, embed_tokens, lm_head], by this model's names"
        notice(StrictWarning(f"{problem} Set model.lora.targets to {targets}."))


def _number_labels(labels: list[Any], config: Any) -> tuple[list[str] | None, list[int]]:
    """The classes' names, if they have any, and each of the distinct labels' number."""
    classes = None
    if any(isinstance(label, str) for label in labels):
        names = set(map(str, labels))
        # A head that is already trained on these classes keeps its order.
        known = [config.id2label[number] for number in sorted(config.id2label)]
        classes = known if names <= set(known) else sorted(names)
        numbers = {name: number for number, name in enumerate(classes)}
        labels = [numbers[str(label)] for label in labels]
    if (len(classes) if classes else max(labels) + 1) < 2:
        raise InputError("Every example has the same label. A classifier needs two classes.")
    return classes, labels
