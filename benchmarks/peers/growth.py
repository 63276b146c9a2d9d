"""xlatrain on jobs of two sizes, for the costs that must not grow with the job."""

import io
import random
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.meters import Cost, cost_of_children, cpu_seconds_with_children
from xlatrain import Trainer
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import RunFolder

_CORES, _BATCH, _SHARDS, _SIDE = 8, 64, 8, 32


def measure(job: str, reading: str, **sizes: Any) -> float:
    """One of a `Cost`'s readings for a fresh run of the function called `job`."""
    return getattr(globals()[job](**sizes), reading)


def rows_to_first_step(rows: int) -> Cost:
    return _cost(model=nn.Linear(1, 2), data=partial(_rows, rows), cores=_CORES, max_steps=1)


def optimizer_to_first_step(parameters: int, is_own: bool) -> Cost:
    width = round((parameters / 4) ** 0.5)
    return _cost(
        model=lambda: nn.Sequential(*(nn.Linear(width, width) for _ in range(4))),
        data=(torch.zeros(8, width), torch.zeros(8, dtype=torch.int64)),
        optimizer=(lambda weights: torch.optim.AdamW(weights)) if is_own else "adamw",
        batch_size=2,
        max_steps=1,
    )


def corpus_to_first_step(lines: int) -> Cost:
    """Of a second start, which finds the tokens of the first."""
    return _cost(**_corpus(lines))


def resuming_at(step: int) -> Cost:
    """Of running one more step of a stream."""
    keys = {"model": nn.Linear(1, 2), "data": _Counting(), "batch_size": 64, "num_workers": 0}
    with tempfile.TemporaryDirectory() as folder:
        Trainer(**keys, max_steps=step, device="cpu", output_dir=folder).fit()
        return cost_of_children(Trainer(**keys, max_steps=step + 1, output_dir=folder).fit)


def save_milliseconds(records: int) -> float:
    """The CPU time of a run's next saves, with ten more records at each."""
    keys = ("step", "epoch", "train_loss", "train_accuracy", "lr", "examples_per_second")
    history = [{key: random.random() for key in keys} for _ in range(records + 260)]
    tensors = {"model/weight": torch.zeros(256, 256)}
    with tempfile.TemporaryDirectory() as folder:
        store = CheckpointStore(RunFolder(folder), keep=3)
        store.save(Checkpoint(0, tensors, {}, history[:records]))
        start = time.process_time()
        for step in range(1, 27):
            store.save(Checkpoint(step, tensors, {}, history[: records + 10 * step]))
        return 1000 * (time.process_time() - start) / 26


def decodes_a_picture(pictures: int) -> float:
    with tempfile.NamedTemporaryFile() as tally:
        _cost(**_from_shards(_pipeline(pictures, tally.name), workers=0))
        return Path(tally.name).stat().st_size / pictures


def pictures_a_second(pictures: int, is_bare: bool, of_cpu: bool) -> float:
    """Over the second epoch, when the workers have started and the step has compiled."""
    stream, ends = _pipeline(pictures), {}
    clock = cpu_seconds_with_children if of_cpu else time.perf_counter
    if is_bare:
        loader = DataLoader(stream, _BATCH, num_workers=_CORES, persistent_workers=True)
        for epoch in (1, 2):
            deque(loader, maxlen=0)
            ends[epoch] = clock()
    else:
        keys = _from_shards(stream, workers=1) | {"epochs": 2}
        note = [lambda record: ends.update({record["epoch"]: clock()})]
        keys |= {"log_every": pictures // (_CORES * _BATCH), "callbacks": note}
        with tempfile.TemporaryDirectory() as folder:  # Unwatched, as watching takes CPU time.
            Trainer(**keys, device="cpu", output_dir=folder).fit()
    return pictures / (ends[2] - ends[1])


def _cost(**keys: Any) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        return cost_of_children(Trainer(**keys, device="cpu", output_dir=folder).fit)


def _rows(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(count, 1), torch.randint(2, (count,))


class _Counting(IterableDataset[Any]):
    place = 0

    def __iter__(self) -> Iterator[Any]:
        while True:
            self.place += 1
            yield torch.tensor([self.place % 7.0]), self.place % 2

    def state_dict(self) -> dict[str, int]:
        return {"place": self.place}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.place = state["place"]


@cache
def _corpus(lines: int) -> dict[str, Any]:
    """The keys of a run on so many lines of 20 words, which has been started once."""
    import tokenizers
    import transformers

    words = [f"w{number}" for number in range(1000)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0")
    file = Path(tempfile.mkdtemp(), "train.txt")
    file.write_text("\n".join(" ".join(random.choices(words, k=20)) for _ in range(lines)))
    sizes = {"model_type": "gpt2", "vocab_size": 1000, "n_embd": 16, "n_layer": 1, "n_head": 1}
    keys = {
        "model": {"name": "hf_causal_lm", "args": sizes | {"bos_token_id": 0, "eos_token_id": 0}},
        "data": {"name": "text", "root": str(file), "tokenizer": tokenizer, "pack": True},
        "batch_size": 2,
        "max_steps": 1,
    }
    _cost(**keys)
    return keys


def _from_shards(stream: Any, workers: int) -> dict[str, Any]:
    """The model is next to nothing, as it runs on the CPUs that decode."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    data = {"name": stream, "normalize": {"mean": 0.5, "std": 0.5}}
    keys = {"cores": _CORES, "batch_size": _BATCH, "num_workers": workers}
    return {"model": model, "data": data, **keys}


def _pipeline(pictures: int, tally: str | None = None) -> Any:
    import webdataset

    stream = webdataset.WebDataset(_shards(pictures), shardshuffle=False).to_tuple("jpg", "cls")
    return stream.map_tuple(partial(_decoded, tally=tally), int)


def _decoded(content: bytes, tally: str | None) -> torch.Tensor:
    if tally:
        with Path(tally).open("a") as file:
            file.write(".")
    image = Image.open(io.BytesIO(content)).resize((_SIDE, _SIDE))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@cache
def _shards(pictures: int) -> list[str]:
    """JPEGs of ImageNet's usual size."""
    import webdataset

    noise = np.random.default_rng(0).integers(0, 256, (94, 125, 3), np.uint8)
    Image.fromarray(noise).resize((500, 375)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    folder = tempfile.mkdtemp()
    paths = [f"{folder}/{number}.tar" for number in range(_SHARDS)]
    with webdataset.TarWriter(paths[0]) as shard:
        for number in range(pictures // _SHARDS):
            shard.write({"__key__": str(number), "jpg": jpeg.getvalue(), "cls": number % 10})
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return paths
