"""Records of words with a tag for each, as inputs of a token classifier."""

import copy
import itertools
from dataclasses import replace
from typing import Any

from xlatrain.data.sources.text.cache import Columns
from xlatrain.data.sources.text.special_tokens import SpecialTokens
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.data.sources.text.tokens import IGNORED, Bucket
from xlatrain.errors import InputError
from xlatrain.recipe.values import shown

_WORDS = ("tokens", "words", "text")
_TAGS = ("labels", "tags", "ner_tags")


def usual_fields(first: Record) -> list[str]:
    spellings = ([*map(first.spelled, names)] for names in (_WORDS, _TAGS))
    return [next((n for n in names if n in first.fields), names[0]) for names in spellings]


class TagEncoder:
    """Gives each word's tag to its first token. The words are tokenised as the text they make."""

    warning = None

    def __init__(self, tokenizer: Any, fields: list[str], longest: Bucket) -> None:
        if not tokenizer.is_fast:
            raise InputError("data.tokenizer: tagging words needs one with a tokenizer.json.")
        # A tokenizer remembers its last truncation, and would be saved with it.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._special = SpecialTokens(self._tokenizer)
        self._fields, self._longest = fields, longest["input_ids"]
        # Each tag's number in the columns, by the order in which they were met.
        self.labels: dict[int | str, int] = {}
        self.cut = 0

    def __call__(self, records: list[Record]) -> Columns:
        sentences = list(map(self._words_and_tags, records))
        texts = [" ".join(words) for words, _ in sentences]
        whole = self._tokenizer(texts, verbose=False)["input_ids"]
        self.cut += sum(len(ids) > self._longest for ids in whole)
        found = self._tokenizer(
            texts, truncation=True, max_length=self._longest, return_offsets_mapping=True
        )
        pairs = zip(sentences, found["offset_mapping"], strict=True)
        labels = [_aligned(*sentence, spans) for sentence, spans in pairs]
        return {"input_ids": found["input_ids"], "labels": labels}

    def _words_and_tags(self, record: Record) -> tuple[list[str], list[int]]:
        words, tags = (_items(record, field) for field in self._fields)
        if len(words) != len(tags):
            record.refuse(f"there are {len(words)} words, but {len(tags)} tags. Give one a word.")
        for_words, for_tags = self._fields
        for end in (0, -1):  # Such as [CLS] and [SEP], which the tokenizer adds by itself.
            if words[1:] and (word := words[end].text(for_words)) and not self._special.bare(word):
                del words[end], tags[end]
        numbers = [
            IGNORED
            if tag.fields[for_tags] in (IGNORED, str(IGNORED))
            else self.labels.setdefault(tag.label(for_tags), len(self.labels))
            for tag in tags
        ]
        return [word.text(for_words) for word in words], numbers


def _items(record: Record, field: str) -> list[Record]:
    """A record for each item of a list. In a table's cell, spaces part them."""
    value = record.value(field)
    if isinstance(value, str) and not value.startswith(("['", '["')):
        value = value.split()
    if not isinstance(value, list):
        record.refuse(
            f"'{field}' must be a list, or items with spaces between, not {shown(value)}."
        )
    return [replace(record, fields={field: item}) for item in value]


def _aligned(words: list[str], tags: list[int], spans: list[tuple[int, int]]) -> list[int]:
    """`spans` are the tokens' places in the text. A special token has none."""
    owners = [number for number, word in enumerate(words) for _ in f" {word}"][1:]
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    labels, tagged = [], set()
    for start, end in spans:
        word = owners[end - 1] if end > start else None
        # A token may be just the space before its word.
        if word is None or word in tagged or end <= starts[word]:
            labels.append(IGNORED)
        else:
            labels.append(tags[word])
            tagged.add(word)
    return labels
