"""Turns records of text into the inputs of each kind of model."""

import copy
from typing import Any

import numpy as np

from xlatrain.data.text.textfiles import Record
from xlatrain.data.text.tokens import IGNORED, Bucket, Example
from xlatrain.hf.models import CLASSIFIER, SEQ2SEQ


class Encoder:
    """Cuts examples to the lengths in `longest`, if given, and counts those that it cut."""

    def __init__(self, task: str, tokenizer: Any, fields: list[str], longest: Bucket) -> None:
        # A tokenizer remembers its last truncation, and would be saved with it.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._task, self._fields, self._longest = task, fields, longest
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.cut = 0

    def __call__(self, records: list[Record]) -> list[Example]:
        """A classifier's labels are left to the caller, who knows all the classes."""
        fields = self._fields[:-1] if self._task == CLASSIFIER else self._fields
        texts = [[record.text(field) for record in records] for field in fields]
        examples = self._encode(texts, {})
        for i, example in enumerate(examples):
            if any(len(example.get(name, ())) > most for name, most in self._longest.items()):
                # The tokenizer knows which special tokens to keep at the end.
                (shorter,) = self._encode([[column[i]] for column in texts], self._longest)
                examples[i] = {name: ids[: self._longest[name]] for name, ids in shorter.items()}
                self.cut += 1
        return [
            {name: np.array(ids, np.int32) for name, ids in example.items()} for example in examples
        ]

    def _encode(self, texts: list[list[str]], longest: Bucket) -> list[dict[str, list[int]]]:
        def tokenize(name: str, *texts: list[str], **options: Any) -> Any:
            limit = {"truncation": name in longest, "max_length": longest.get(name)}
            return self._tokenizer(*texts, verbose=False, **limit, **options)

        if self._task == CLASSIFIER:
            found = tokenize("input_ids", *texts)
            # Segment ids tell the two texts of a pair apart.
            names = ["input_ids", "token_type_ids"][: len(texts)]
            columns = {name: found[name] for name in names if name in found}
            return [{n: column[i] for n, column in columns.items()} for i in range(len(texts[0]))]
        inputs = tokenize("input_ids", texts[0])["input_ids"]
        if self._task == SEQ2SEQ:
            targets = tokenize("labels", text_target=texts[1])["input_ids"]
            pairs = zip(inputs, map(self._ended, targets), strict=True)
            return [{"input_ids": ids, "labels": labels} for ids, labels in pairs]
        if len(texts) == 1:
            return [{"input_ids": ids, "labels": ids} for ids in map(self._ended, inputs)]
        targets = tokenize("labels", texts[1], add_special_tokens=False)["input_ids"]
        pairs = zip(map(self._unended, inputs), map(self._ended, targets), strict=True)
        return [
            {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}
            for prompt, answer in pairs
        ]

    def _ended(self, ids: list[int]) -> list[int]:
        """A model must learn where to stop, and not every tokenizer marks it."""
        return self._unended(ids) + self._end

    def _unended(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids[-1:] == self._end else ids
