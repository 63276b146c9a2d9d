"""One pass over the records: their tokens, and all that a run must know about them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xlatrain.data.io import stores
from xlatrain.data.io.files import Report
from xlatrain.data.sources.text.cache import Columns
from xlatrain.data.sources.text.chat import ChatEncoder
from xlatrain.data.sources.text.encoding import Encoder
from xlatrain.data.sources.text.fields import is_formatted, passed_over
from xlatrain.data.sources.text.in_memory import Table
from xlatrain.data.sources.text.marks import is_left_out
from xlatrain.data.sources.text.messages import read_chat
from xlatrain.data.sources.text.preferences import PairEncoder
from xlatrain.data.sources.text.special_tokens import SpecialTokens
from xlatrain.data.sources.text.tagging import TagEncoder
from xlatrain.data.sources.text.textfiles import Record, read_records
from xlatrain.data.sources.text.tokens import IGNORED, Bucket
from xlatrain.data.splits import PromptFormat
from xlatrain.hf.models import CAUSAL_LM, CLASSIFIER, SEQ2SEQ, TOKEN_CLASSIFIER

_RECORDS_AT_ONCE = 2000
AnyEncoder = Encoder | ChatEncoder | PairEncoder | TagEncoder
# A file, or rows from Python.
Source = str | Table


@dataclass(frozen=True)
class Form:
    """How records are read. Along with the tokenizer, it decides their tokens."""

    task: str
    fields: list[str]
    # The recipe names the fields, so what they leave out is left out on purpose.
    are_named: bool
    is_chat: bool
    # Chats whose prompts have been through the template already, and are read as plain text.
    is_formatted: bool
    are_pairs: bool
    longest: Bucket

    @property
    def has_answers(self) -> bool:
        return self.task in (CAUSAL_LM, SEQ2SEQ) and (self.is_chat or len(self.fields) > 1)

    def prompt_format(self) -> PromptFormat:
        fields = self.fields[:2] if self.are_pairs else self.fields
        cut_to = self.longest.get("input_ids") if self.task == SEQ2SEQ else None
        return PromptFormat(fields, self.is_chat, cut_to)

    def encoder(self, tokenizer: Any) -> AnyEncoder:
        if self.are_pairs:
            return PairEncoder(tokenizer, self.fields, self.longest, self.is_chat)
        if self.task == TOKEN_CLASSIFIER:
            return TagEncoder(tokenizer, self.fields, self.longest)
        if self.is_chat:
            return ChatEncoder(tokenizer, self.fields, self.longest)
        return Encoder(self.task, tokenizer, self.fields, self.longest)


def records_in(source: Source) -> Iterator[Record]:
    return source.records() if isinstance(source, Table) else read_records(source)


def examples_in(splits: Sequence[Sequence[Source]], form: Form, rows: list[int]) -> list[Record]:
    """The records that became these rows of the tokens, if the form has answers. `rows` ascend."""

    def is_example(record: Record) -> bool:
        if is_left_out(record, form.fields):
            return False
        return not form.is_chat or bool(read_chat(record, form.fields).answers)

    records = itertools.chain.from_iterable(map(records_in, itertools.chain(*splits)))
    examples, wanted = itertools.islice(filter(is_example, records), rows[-1] + 1), set(rows)
    return [record for row, record in enumerate(examples) if row in wanted]


def tokenise(
    splits: Sequence[Sequence[Source]],
    form: Form,
    tokenizer: Any,
    progress: Report,
    facts: dict[str, Any],
) -> Iterator[Columns]:
    """Yields the tokens, and notes in `facts` all that a later run must know without them."""
    encode, rows_each = form.encoder(tokenizer), 2 if form.are_pairs else 1
    special = SpecialTokens(tokenizer)
    labels = encode.labels if isinstance(encode, TagEncoder) else {}
    facts |= {"counts": [], "highest_id": 0, "unlabelled": 0, "left_out": 0, "warning": None}
    for split in splits:
        facts["counts"].append(0)
        for source in split:
            records = records_in(source)
            while group := list(itertools.islice(records, _RECORDS_AT_ONCE)):
                kept = [r for r in group if not (form.has_answers and is_left_out(r, form.fields))]
                facts["warning"] = facts["warning"] or _first_warning(kept, form, special)
                columns = encode(kept) if kept else {"input_ids": []}
                count = len(columns["input_ids"]) // rows_each
                facts["counts"][-1] += count
                facts["left_out"] += len(group) - count
                if not count:
                    continue
                rows = itertools.chain(*columns.values())
                facts["highest_id"] = max(facts["highest_id"], *(max(r, default=0) for r in rows))
                targets = columns.get("labels", columns["input_ids"])
                bare = sum(all(i == IGNORED for i in ids[1:]) for ids in targets)
                facts["unlabelled"] += bare // rows_each
                if form.task == CLASSIFIER:
                    found = (record.label(form.fields[-1]) for record in kept)
                    columns["labels"] = [[labels.setdefault(label, len(labels))] for label in found]
                yield columns
                name = stores.shown(group[0].path)
                progress(f"Tokenising {name}: {facts['counts'][-1]:,} examples")
    facts["warning"] = facts["warning"] or encode.warning
    facts |= {"cut": encode.cut, "labels": list(labels)}


def _first_warning(records: list[Record], form: Form, special: SpecialTokens) -> str | None:
    checks_fields = (form.has_answers or form.task == CAUSAL_LM) and not form.are_named
    for record in records:
        if record.warning:
            return record.located(record.warning)
        if form.is_formatted and not is_formatted(form.fields, record, special):
            return record.located(
                "this prompt needs the chat template, but the first has been through it already. "
                "Give them all one form, or set data.chat to false."
            )
        if checks_fields and (problem := passed_over(record, form.fields, form.task, form.is_chat)):
            return record.located(problem)
    return None
