"""The rows for decoding on the device."""

from benchmarks.rows import Bar, Row
from benchmarks.turns import Calls, Entry


def generation_rows(quick: bool) -> dict[str, Row]:
    layers, tokens = (1, 16) if quick else (8, 128)
    return {
        "decode-jax": _against_jax(layers, tokens),
        # transformers compiles for seconds at each token, so this row has few of them.
        "decode-transformers": _against_transformers(1, 1 if quick else 4),
        "decode-host": _host_time(layers, tokens // 8, tokens * 2),
    }


def _title(layers: int, tokens: int) -> str:
    return f"Greedy decoding, {layers}-layer Llama, 8 prompts, {tokens} new tokens"


def _rate(way: str, layers: int, tokens: int, is_new_length: bool = False) -> Entry:
    keys = {"way": way, "layers": layers, "new_tokens": tokens, "is_new_length": is_new_length}
    return Calls("generating", "tokens_a_second", keys)


def _against_jax(layers: int, tokens: int) -> Row:
    entries = {way: _rate(way, layers, tokens) for way in ("xlatrain", "JAX")}
    return Row(
        _title(layers, tokens),
        "tokens/s",
        entries,
        [Bar("JAX", ("xlatrain",), 1.1, is_ceiling=True)],
    )


def _against_transformers(layers: int, tokens: int) -> Row:
    """Prompts differ in length from batch to batch. transformers' best case is that they do not."""
    entries = {way: _rate(way, layers, tokens, True) for way in ("xlatrain", "transformers")}
    entries[repeated := "transformers, one length"] = _rate("transformers", layers, tokens)
    bars = [Bar("xlatrain", ("transformers",), 20), Bar("xlatrain", (repeated,), 1)]
    return Row(_title(layers, tokens), "tokens/s", entries, bars)


def _host_time(layers: int, few: int, many: int) -> Row:
    entries: dict[str, Entry] = {
        f"{tokens} new tokens": Calls(
            "generating", "host_milliseconds", {"layers": layers, "new_tokens": tokens, "calls": 3}
        )
        for tokens in (few, many)
    }
    small, large = entries
    bar = Bar(large, (small,), 1.2, is_ceiling=True)
    return Row(f"The host's work to decode a batch, {layers}-layer Llama", "CPU ms", entries, [bar])
