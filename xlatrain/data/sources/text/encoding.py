"""Turns records of text into the inputs of each kind of model."""

import copy
import hashlib
import json
from typing import Any

from xlatrain.data.sources.text.cache import Columns
from xlatrain.data.sources.text.special_tokens import SpecialTokens
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.data.sources.text.tokens import IGNORED, Bucket
from xlatrain.hf.models import CAUSAL_LM, CLASSIFIER, SEQ2SEQ

# Settings that change how a tokenizer cuts or marks a text, and are not in its vocabulary.
_SETTINGS = (
    *("truncation_side", "split_special_tokens", "src_lang", "tgt_lang"),
    *("eos_token_id", "sep_token_id"),
)


class Encoder:
    """Tokenises many records at a call, which the tokenizer spreads over the host's CPUs.

    It cuts examples to the lengths in `longest`, if given, and counts those that it cut. A lone
    text for a model that generates or fills in is given no labels: they follow from its ids.
    """

    warning = None

    def __init__(self, task: str, tokenizer: Any, fields: list[str], longest: Bucket) -> None:
        # A tokenizer remembers its last truncation, and would be saved with it.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._task, self._fields, self._longest = task, fields, longest
        self._special = SpecialTokens(self._tokenizer)
        self._of_targets = SpecialTokens(self._tokenizer, is_target=task == SEQ2SEQ)
        self.cut = 0

    def prompt(self, text: str, most: int | None) -> list[int]:
        """The ids that the model is given, to answer `text`. They are cut to `most`."""
        is_instruction = self._task == CAUSAL_LM and len(self._fields) == 3
        return self._inputs([text + "\n\n" * is_instruction], most)[0]

    def __call__(self, records: list[Record]) -> Columns:
        """The records' token ids. A classifier's labels are left to the caller."""
        texts = self._texts(records)
        columns = self._encode(texts, {})
        limits = {name: most for name, most in self._longest.items() if name in columns}
        too_long = sorted(
            {i for n, most in limits.items() for i, ids in enumerate(columns[n]) if len(ids) > most}
        )
        if too_long:
            # The tokenizer knows which special tokens to keep at the end.
            shorter = self._encode([[part[i] for i in too_long] for part in texts], self._longest)
            for name, rows in shorter.items():
                for i, ids in zip(too_long, rows, strict=True):
                    columns[name][i] = ids[: limits[name]]
            self.cut += len(too_long)
        return columns

    def _texts(self, records: list[Record]) -> list[list[str]]:
        fields = self._fields[:-1] if self._task == CLASSIFIER else self._fields
        if len(fields) < 3:
            return [[record.text(field) for record in records] for field in fields]
        # An instruction, an input that most examples leave empty, and the answer.
        prompts = [
            "\n\n".join(filter(None, (record.text(fields[0]), record.optional_text(fields[1]))))
            + "\n\n" * (self._task == CAUSAL_LM)
            for record in records
        ]
        return [prompts, [record.text(fields[2]) for record in records]]

    def _encode(self, texts: list[list[str]], longest: Bucket) -> Columns:
        special, most = self._special, longest.get("input_ids")
        if self._task == CLASSIFIER and len(texts) == 2:
            found = self._tokenize(most, *([*map(special.bare, part)] for part in texts))
            # Segment ids tell the two texts of a pair apart.
            return {name: found[name] for name in ("input_ids", "token_type_ids") if name in found}
        if len(texts) == 1 and self._task not in (CAUSAL_LM, CLASSIFIER):  # To be corrupted.
            rows = self._plain([*map(special.bare, texts[0])], most)
            ends = self._tokenizer.eos_token_id, self._tokenizer.sep_token_id
            separator = [i for i in ends if i is not None][:1]
            return {"input_ids": [ids + separator * (ids[-1:] != separator) for ids in rows]}
        inputs = self._inputs(texts[0], most)
        if self._task == CLASSIFIER:
            return {"input_ids": inputs}
        if len(texts) == 1:
            return {"input_ids": list(map(special.ended, texts[0], inputs))}
        if self._task == SEQ2SEQ:
            answers = list(map(self._of_targets.bare, texts[1]))
            targets = self._tokenize(longest.get("labels"), text_target=answers)["input_ids"]
            return {"input_ids": inputs, "labels": list(map(special.ended, answers, targets))}
        targets = self._plain([*map(special.unstarted, texts[1])], longest.get("labels"))
        pairs = list(zip(inputs, map(special.ended, texts[1], targets), strict=True))
        return {
            "input_ids": [prompt + answer for prompt, answer in pairs],
            "labels": [[IGNORED] * len(prompt) + answer for prompt, answer in pairs],
        }

    def _inputs(self, texts: list[str], most: int | None) -> list[list[int]]:
        """Each text with the tokenizer's special tokens. A causal model's is left open."""
        special = self._special
        if special.suffix and self._task != CAUSAL_LM:
            return self._tokenize(most, [*map(special.bare, texts)])["input_ids"]
        # A formatted text is tokenised as it stands: the word after a special token may be split
        # otherwise than a text's first.
        started = self._plain([text.lstrip() for text in texts if special.is_started(text)], most)
        others = [text for text in texts if not special.is_started(text)]
        rows = self._tokenize(most, others)["input_ids"] if others else []
        if special.suffix[-1:] == [self._tokenizer.eos_token_id]:
            rows = [ids[:-1] for ids in rows]
        groups = iter(rows), iter(started)
        return [next(groups[special.is_started(text)]) for text in texts]

    def _plain(self, texts: list[str], most: int | None) -> list[list[int]]:
        return self._tokenize(most, texts, add_special_tokens=False)["input_ids"] if texts else []

    def _tokenize(self, most: int | None, *texts: list[str], **options: Any) -> Any:
        options |= {"verbose": False, "return_attention_mask": False}
        return self._tokenizer(*texts, truncation=most is not None, max_length=most, **options)


def tokenizer_digest(tokenizer: Any) -> str:
    """Equal for tokenizers that give the same ids, wherever they were loaded from."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs]
    settings = [getattr(tokenizer, name, None) for name in _SETTINGS]
    text = json.dumps([type(tokenizer).__name__, rules, settings], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()
