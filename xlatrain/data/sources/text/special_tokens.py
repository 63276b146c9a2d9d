"""Gives a text its start and end tokens once, also if it is already in the model's format."""

from contextlib import suppress
from typing import Any

_MARKER = "xlatrain7c1f09text"


def known_word(tokenizer: Any) -> str:
    """A word to try a tokenizer on. One with no unknown token raises for any that it lacks."""
    if tokenizer.convert_tokens_to_ids("a") is not None:
        return "a"
    return min(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys(), default="a")


class SpecialTokens:
    """What a tokenizer puts around a text, and its template around a chat, found by trial.

    With `is_target`, they are those around a seq2seq model's target.
    """

    def __init__(self, tokenizer: Any, is_target: bool = False) -> None:
        self._tokenizer, self._key = tokenizer, "text_target" if is_target else "text"
        found = tokenizer(**{self._key: known_word(tokenizer)}, return_special_tokens_mask=True)
        ids, is_added = found["input_ids"], [*found["special_tokens_mask"], 0]
        first = is_added.index(0)
        self.suffix = [i for i, added in zip(ids[first:], is_added[first:], strict=False) if added]
        self._first, self._last = self._spelled(ids[:first]), self._spelled(self.suffix)
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        added = tokenizer.added_tokens_decoder
        unknown = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
        self._all = {i for i in added if added[i].special} - unknown

        def tokens_in(text: str) -> tuple[str, ...]:
            found = tokenizer(text, add_special_tokens=False)["input_ids"]
            return self._spelled([i for i in found if i in added and i not in unknown])

        opening, middle, closing = _around_a_chat(tokenizer)
        self._openers, self._dividers = tokens_in(opening), tokens_in(middle) or middle.split()
        self._enders = self._spelled(self._end) + tokens_in(closing)
        self._turn_end = list(tokens_in(closing)[:1])

    def end_tokens(self, of_turns: bool) -> list[int]:
        """The token that ends a text and, with `of_turns`, the one that ends a chat's answer."""
        return self._end + self._tokenizer.convert_tokens_to_ids(self._turn_end) * of_turns

    def is_started(self, text: str) -> bool:
        """Whether the text holds the token that the tokenizer would put before it."""
        return text.lstrip().startswith(self._first[:1])

    def is_chat(self, text: str) -> bool:
        """Whether the text starts, and closes a question, as the chat template's output does."""
        return text.lstrip().startswith(self._openers) and any(d in text for d in self._dividers)

    def unstarted(self, text: str) -> str:
        for token in self._first:
            if text.lstrip().startswith(token):
                text = text.lstrip().removeprefix(token)
        return text

    def unended(self, text: str) -> str:
        """Without the tokens at its end that end a text or a turn."""
        while token := next(filter(text.rstrip().endswith, self._enders), None):
            text = text.rstrip().removesuffix(token)
        return text

    def as_answered(self, text: str) -> str:
        """Without its special tokens, as a model's answer is given."""
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return text if self._all.isdisjoint(ids) else decoded(self._tokenizer, ids)

    def bare(self, text: str) -> str:
        """Without those of its first and last tokens that the tokenizer adds by itself."""
        for token in self._last[::-1]:
            if text.rstrip().endswith(token):
                text = text.rstrip().removesuffix(token).rstrip()
        return self.unstarted(text)

    def ended(self, text: str, ids: list[int]) -> list[int]:
        """The text's ids with one end token: a model must learn to stop."""
        has_end = ids[-1:] == self._end or text.rstrip().endswith(self._enders)
        # A formatted chat may end otherwise than the usual answer, as after a call of a tool.
        has_own_end = self.is_chat(text) and ids[-1] in self._all
        return ids if has_end or has_own_end else ids + self._end

    def _spelled(self, ids: list[int]) -> tuple[str, ...]:
        if self._tokenizer.split_special_tokens:  # No text can then hold one.
            return ()
        return tuple(filter(str.strip, self._tokenizer.convert_ids_to_tokens(ids)))


def decoded(tokenizer: Any, ids: list[int], skip_special_tokens: bool = True) -> str:
    """The text as it was written. T5's tokenizer, for one, would turn "a , b" into "a, b"."""
    return tokenizer.decode(
        ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )


def _around_a_chat(tokenizer: Any) -> tuple[str, str, str]:
    """What the template writes before a question, between it and its answer, and after that."""
    turns = [{"role": role, "content": _MARKER} for role in ("user", "assistant")]
    with suppress(Exception):  # There may be no template, or one that insists on more.
        text = tokenizer.apply_chat_template(turns, tokenize=False)
        opening, middle, closing = text.split(_MARKER)
        return opening, middle, closing
    return "", "", ""
