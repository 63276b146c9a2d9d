"""The rows for an adapter's base in int8 and nf4."""

from benchmarks.rows import Bar, Row
from benchmarks.turns import Calls, Entry

AS_PLANNED, WITH_COPIES, OF_A_CHIP = "as planned", "with fp32 copies", "of a v5e"


def quantized_rows(quick: bool) -> dict[str, Row]:
    return {
        "nf4-8b": _on_one_chip(2 if quick else 32),
        "int8-memory": _against_bf16(2 if quick else 8),
        "nf4-loading": _loading(1 if quick else 22),
    }


def _on_one_chip(layers: int) -> Row:
    keys = {"dtype": "nf4", "layers": layers, "tokens": 2048, "remat": True}
    entries: dict[str, Entry] = {"memory": Calls("quantized", "gibibytes_beside_a_chip", keys)}
    title = f"LoRA on Llama 3.1 8B in nf4, {layers} layers, 2,048 tokens, by XLA:CPU's count"
    bar = Bar(f"memory, {WITH_COPIES}", (f"memory, {OF_A_CHIP}",), 14 / 16, is_ceiling=True)
    return Row(title, "GiB", entries, [bar], is_exact=True)


def _against_bf16(layers: int) -> Row:
    """The vocabulary is small, so that the linear layers are most of the weights."""
    keys = {"layers": layers, "tokens": 128, "remat": False, "vocab_size": 4096}
    entries: dict[str, Entry] = {
        dtype: Calls("quantized", "planned_gibibytes", keys | {"dtype": dtype})
        for dtype in ("int8", "bf16")
    }
    title = f"LoRA on {layers} layers of Llama 3.1 8B, 128 tokens, by XLA:CPU's count"
    bar = Bar("int8", ("bf16",), 0.65, is_ceiling=True)
    return Row(title, "GiB", entries, [bar], is_exact=True)


def _loading(layers: int) -> Row:
    entries: dict[str, Entry] = {
        "peak above the libraries": Calls("large_models", "nf4_mebibytes", {"layers": layers}),
        "bf16 weights": Calls("large_models", "bf16_mebibytes", {"layers": layers}),
    }
    peak, size = entries
    title = f"The host's memory to load a Llama in nf4, {layers} layers of 2,048"
    return Row(title, "MiB", entries, [Bar(peak, (size,), 1, is_ceiling=True)], is_exact=True)
