"""Streams that are shared out by file: what each core is fed, and from where it goes on."""

import io
import json
import random
import secrets
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import datasets
import fsspec
import hf_cases
import numpy as np
import pytest
import torch
import transformers
import webdataset
from datafiles import image_files, write_files
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from objectstore import failing_reads, object_store
from reference import assert_same_weights
from torch.utils.data import IterableDataset

from xlatrain import InputError, Trainer
from xlatrain.data.fingerprint import data_fingerprint
from xlatrain.data.loading.base import LoadingOptions, Share
from xlatrain.data.loading.batch_sources import batch_source
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.loading.iterator_state import iterator_state_at, plain_to_state
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.vision import shards
from xlatrain.data.splits import Collate
from xlatrain.recipe.schema import Data
from xlatrain.runs.fingerprints import differences
from xlatrain.worker.all_gather import HostAllGather, free_address

SIZES = [30, 7, 19, 1, 24]
EDGES = np.cumsum([0, *SIZES]).tolist()
EVERY = list(range(EDGES[-1]))
FILES = [EVERY[start:stop] for start, stop in pairwise(EDGES)]


def load(source, **keys):
    return load_data(Data(name=source, **keys), 0)


def on_cores(stream, cores, work, workers=0, batch=12, capacity=3, ordinals=None, collate=None):
    """`work(feed)` on a thread a core. Gives the results, and what the user was told."""
    address, key, notices = free_address(), secrets.token_bytes(8), []
    ordinals = ordinals or range(cores)

    def core(seat):
        all_gather = HostAllGather(address, key, seat, len(ordinals))
        share = Share(ordinals[seat], cores, batch // cores)
        options = LoadingOptions(
            steps_per_execution=capacity,
            num_workers=workers,
            all_gather=all_gather,
            tick=lambda: random.SystemRandom().random() < 0.2,
            notice=notices.append,
        )
        return work(batch_source(Fetcher(stream, collate, 0), share, options))

    with ThreadPoolExecutor(len(ordinals)) as threads:
        return list(threads.map(core, range(len(ordinals)))), " ".join(notices)


def numbers_in(chunk):
    examples = chunk.parts[0]["examples"]
    column = examples["id"] if isinstance(examples, dict) else examples[-1]
    return column[: chunk.steps].flatten(1).tolist()


def epoch(stream, cores, number=0, saved=None, skip=0, **options):
    """Each step's examples over all cores, the position after each as it is stored, and notices."""

    def work(feed):
        if saved:
            feed.load_state_dict(saved)
        steps, positions, ends = [], [], []
        for chunk in feed.epoch(number, skip, None):
            for row in numbers_in(chunk):
                steps.append(row)
                positions.append(feed.state_dict(number, skip + len(steps)))
            ends.append(chunk.ends_epoch)
        assert ends[::-1] == [place == 0 for place in range(len(ends))]
        return steps, positions

    results, notices = on_cores(stream, cores, work, **options)
    steps, positions = (zip(*part, strict=True) for part in zip(*results, strict=True))
    stored = [json.loads(json.dumps(at[0])) for at in positions]
    return [list(chain(*step)) for step in steps], stored, notices


def from_files(shard, shards, files=FILES):
    return ({"id": number} for file in files[shard::shards] for number in file)


def parquet():
    for number, file in enumerate(FILES):
        datasets.Dataset.from_dict({"id": file}).to_parquet(f"part-{number}.parquet")
    files = str(Path("part-*.parquet").absolute())
    return datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir="hub"
    )


def write_shards(prefix="train", files=FILES):
    picture = next(iter(image_files().values()))
    for number, file in enumerate(files):
        with webdataset.TarWriter(f"{prefix}-{number}.tar") as shard:
            for label in file:
                shard.write({"__key__": f"n{label}", "png": picture, "cls": label})
    return str(Path(f"{prefix}-{{0..{len(files) - 1}}}.tar").absolute())


def pipeline():
    stream = webdataset.WebDataset(write_shards(), shardshuffle=100).shuffle(10)
    return stream.decode().to_tuple("cls")


KINDS = {
    "function": lambda: load(from_files),
    "parquet": lambda: load(parquet()),
    "shuffled parquet": lambda: load(parquet().shuffle(seed=0, buffer_size=10)),
    "WebDataset": lambda: load(pipeline()),
    "recipe": lambda: load("webdataset", root=write_shards(), image_size=4),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_example_is_read_once_and_any_step_is_resumed_exactly(kind, monkeypatch):
    monkeypatch.setattr("xlatrain.data.sources.streams.huggingface._FILES_A_GROUP", 2)
    stream = KINDS[kind]().train
    for cores in (1, 3, 6):
        steps, positions, notices = epoch(stream, cores, 1)
        seen = list(chain(*steps))
        assert len(seen) == len(set(seen)) == 72 and "drops its last 9 " in notices
        assert ("5 reader(s) and not 6" in notices) == (cores == 6 and kind != "function")
        assert ("6 shards are empty" in notices) == (cores == 6 and kind == "function")
        for done in (1, 3, 5):
            assert epoch(stream, cores, 1, positions[done - 1], done)[0] == steps[done:]
        elsewhere = list(chain(*steps[:2], *epoch(stream, 2, 1, positions[1], 2)[0]))
        assert len(elsewhere) == len(set(elsewhere)) == 72
        assert scored(stream, cores) == EVERY
    assert (epoch(stream, 1, 0)[0] == epoch(stream, 1, 1)[0]) == (kind == "function")


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(0, 40), min_size=1), st.sampled_from([1, 2, 4]), st.integers(1, 4))
def test_shards_of_any_lengths_fill_every_step_that_they_can(sizes, cores, capacity):
    files = [range(100 * number, 100 * number + size) for number, size in enumerate(sizes)]
    stream = load(partial(from_files, files=files)).train
    steps, positions, _ = epoch(stream, cores, batch=8, capacity=capacity)
    assert len(steps) == sum(sizes) // 8 and len(set(chain(*steps))) == 8 * len(steps)
    for done in range(max(len(steps) - 3, 1), len(steps)):
        assert epoch(stream, cores, 0, positions[done - 1], done, batch=8)[0] == steps[done:]


def test_hosts_that_share_a_part_of_the_batch_are_fed_alike():
    def work(feed):
        return list(chain(*map(numbers_in, feed.epoch(0, 0, None))))

    stream = load(from_files).train
    first, second = on_cores(stream, 2, work)[0]
    assert on_cores(stream, 2, work, ordinals=[0, 0, 1, 1])[0] == [first, first, second, second]


def test_loader_processes_share_the_files_and_a_resumed_run_keeps_their_order():
    stream = load(parquet().shuffle(seed=0, buffer_size=10)).train
    steps, positions, _ = epoch(stream, 1, workers=2)
    assert len(set(chain(*steps))) == 72 and positions[0]["readers"] == 2
    assert epoch(stream, 1, 0, positions[0], 1, workers=0)[0] == steps[1:]


def test_a_picture_is_decoded_once_and_never_to_be_skipped(monkeypatch):
    stream, decoded, decode = KINDS["recipe"]().train, [], shards.decode
    monkeypatch.setattr(shards, "decode", lambda *given: decoded.append(given) or decode(*given))
    _, positions, _ = epoch(stream, 4)
    assert len(decoded) == 81
    decoded.clear()
    epoch(stream, 4, 0, positions[4], 5)
    assert len(decoded) == 81 - 60


def test_what_take_holds_out_is_never_trained_on():
    whole = parquet().shuffle(seed=0, buffer_size=20)
    splits = load((whole.skip(21), whole.take(21)))
    expected = {row["id"] for row in whole.skip(21)}
    for number in (0, 1):
        steps, _, notices = epoch(splits.train, 2, number)
        assert set(chain(*steps)) == expected and "take() and skip()" in notices


def test_an_epoch_of_a_resampled_pipeline_has_the_length_that_it_was_given():
    stream = webdataset.WebDataset(write_shards(), resampled=True, shardshuffle=False)
    stream = load(stream.decode().to_tuple("cls").with_epoch(121)).train
    steps, _, notices = epoch(stream, 3)
    assert len(steps) == 10 and "last 1 " in notices and epoch(stream, 3)[0] == steps


def scored(stream, cores):
    chunks, _ = on_cores(stream, cores, lambda feed: list(map(numbers_in, feed.in_order(None))))
    return sorted(chain(*chain(*chain(*chunks))))


def test_resampled_shards_weigh_alike_however_the_readers_divide_them():
    files = [range(4 * number, 4 * number + 4) for number in range(3)]
    stream = webdataset.WebDataset(write_shards(files=files), resampled=True, shardshuffle=False)
    steps = epoch(load(stream.decode().to_tuple("cls").with_epoch(1200)).train, 2)[0]
    assert np.bincount(np.ravel(steps) // 4) / 1200 == pytest.approx([1 / 3] * 3, abs=0.08)


def test_a_pipeline_that_is_given_its_length_still_gives_each_example_once():
    stream = load(pipeline().with_epoch(81)).train
    steps, _, notices = epoch(stream, 3)
    assert len(set(chain(*steps))) == 72 and "with_epoch()" in notices
    assert scored(stream, 3) == EVERY


def test_a_reader_of_a_pipeline_may_have_only_an_empty_shard():
    stream = webdataset.WebDataset(write_shards(files=[EVERY, []]), shardshuffle=False)
    assert scored(load(stream.decode().to_tuple("cls")).train, 2) == EVERY


def test_a_pipeline_that_augments_is_resumed_exactly():
    stream = load(pipeline().map_tuple(lambda _: random.randrange(10**9))).train
    steps, positions, _ = epoch(stream, 2)
    assert len(set(chain(*steps))) == 72
    assert epoch(stream, 2, 0, positions[2], 3)[0] == steps[3:]


@pytest.mark.parametrize(
    "made",
    [
        lambda rows: rows.filter(lambda _, place: place % 9 < 4, with_indices=True),
        lambda rows: rows.add_column("place", EVERY).map(
            lambda row: {"id": 100 * row["id"] + row["place"]}
        ),
        lambda rows: datasets.interleave_datasets([rows.shard(2, 0), rows.shard(2, 1)]),
    ],
    ids=["filter", "add_column", "interleave"],
)
def test_a_stream_whose_parts_would_hold_other_examples_gives_its_own(made):
    rows = made(parquet())
    stream, expected = load(rows).train, sorted(row["id"] for row in rows)
    assert scored(stream, 2) == expected
    for number in (0, 1):
        assert set(chain(*epoch(stream, 2, number)[0])) <= set(expected)


def test_a_filtered_stream_that_is_mapped_in_batches_is_resumed_exactly():
    rows = parquet().filter(lambda row: row["id"] % 9).map(dict, batched=True, batch_size=5)
    stream = load(rows).train
    steps, positions, _ = epoch(stream, 2, 1)
    for done in range(1, 6):
        assert epoch(stream, 2, 1, positions[done - 1], done)[0] == steps[done:]


@pytest.mark.parametrize("seed", [0, None])
def test_resuming_a_stream_in_another_order_is_pointed_out(seed):
    rows = parquet()
    positions = epoch(load(rows.shuffle(seed=seed)).train, 2)[1]
    notices = epoch(load(rows.shuffle(seed=seed)).train, 2, 0, positions[0], 1)[2]
    assert ("in another order" in notices) == (seed is None)


def test_another_fold_of_a_stream_has_another_fingerprint():
    def differ(*streams):
        return any(differences(*(data_fingerprint(load(stream)) for stream in streams)))

    rows = parquet()
    assert differ(rows.skip(10), rows.skip(20))
    assert differ(rows.shuffle(seed=0).skip(10), rows.shuffle(seed=1).skip(10))
    assert not differ(rows.shuffle(seed=0).skip(10), rows.shuffle(seed=0).skip(10))
    assert not differ(*(rows.shuffle(seed=0).skip(10).shuffle() for _ in range(2)))
    Path("a").mkdir(), Path("b").mkdir()
    folds = write_shards("a/train", FILES[:1]), write_shards("b/train", FILES[1:2])
    assert differ(*(webdataset.WebDataset(fold, shardshuffle=False) for fold in folds))


@pytest.mark.slow
def test_processes_share_unequal_shards_and_resume_to_the_same_bits():
    def rows(shard, shards):
        for number in chain(*[range(50), range(50, 53)][shard::shards]):
            yield torch.tensor([number / 53, 1.0]), torch.tensor([number / 20])

    def fit(steps, folder):
        torch.manual_seed(0)
        return Trainer(
            model=torch.nn.Linear(2, 1),
            data=lambda shard, shards: (rows(shard, shards), rows(shard, shards)),
            **{"backend": "torch", "cores": 2, "batch_size": 4, "num_workers": 0, "loss": "mse"},
            max_steps=steps,
            output_dir=folder,
        ).fit()

    whole, _ = fit(11, "whole"), fit(8, "parts")
    assert_same_weights(fit(11, "parts").model, whole.model, tolerance=0)
    x, y = map(torch.stack, zip(*rows(0, 1), strict=True))
    loss = (whole.model(x) - y).square().mean().item()
    assert (whole.metrics["val_examples"], whole.metrics["val_loss"]) == (53, pytest.approx(loss))


def test_processes_that_shuffle_the_files_differently_are_refused():
    def unseeded():
        import datasets

        def rows(starts):
            for start in starts:
                yield from ({"x": [n / 1e6]} for n in range(start, start + 10**4))

        starts = {"starts": list(range(0, 10**6, 10**4))}
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs=starts)
        return stream.shuffle(buffer_size=10, max_buffer_input_shards=1)

    with pytest.raises(InputError, match="different orders"):
        Trainer(
            model=torch.nn.Linear(1, 1),
            data=unseeded,
            objective=lambda model, batch: model(batch["x"]).mean(),
            **{"backend": "torch", "cores": 2, "num_workers": 0, "max_steps": 1},
        ).fit()


def test_unsharded_the_order_is_that_of_one_core():
    stream = load(pipeline(), shard=False).train
    assert list(map(sorted, epoch(stream, 3)[0])) == list(map(sorted, epoch(stream, 1)[0]))
    with pytest.raises(InputError, match="Counted cannot be shared out"):
        load(Counted(), shard=True)


class Counted(IterableDataset):
    """Keeps its place, and a count of its passes that only its state carries."""

    reads = 0

    def __init__(self):
        self.place = self.passes = self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.place < 50:
            self.place += 1
            Counted.reads += 1
            yield {"id": 1000 * self.epoch + 100 * self.passes + self.place}
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": (self.place, self.passes)}

    def load_state_dict(self, state):
        self.place, self.passes = state["at"]


def test_any_stream_is_told_its_epoch_and_goes_on_from_its_state():
    steps, positions, _ = epoch(Counted(), 2)
    Counted.reads = 0
    assert epoch(Counted(), 2, 0, positions[2], 3)[0] == steps[3:]
    assert Counted.reads == 2 * (50 - 36)
    assert min(epoch(Counted(), 2, 1, positions[-1])[0][0]) == 1101


@pytest.mark.parametrize("kind", ["parquet", "WebDataset"])
def test_a_run_of_format_1_keeps_the_order_that_it_began_with(kind, monkeypatch):
    def work(feed):
        feed.load_state_dict(None)
        return [list(chain(*map(numbers_in, feed.epoch(*at, None)))) for at in [(1, 2), (2, 0)]]

    monkeypatch.setattr("xlatrain.data.sources.streams.huggingface._FILES_A_GROUP", 2)
    if kind == "parquet":
        given = parquet().shuffle(seed=0, buffer_size=10)
    else:
        given = webdataset.WebDataset(write_shards(), shardshuffle=5, seed=1).shuffle(10, seed=2)
        given = given.decode().map(lambda sample: {"id": sample["cls"]})
    (resumed, following), _ = on_cores(load(given).train, 2, work)[0]
    order = [row["id"] for row in given][:72:2]
    assert (list(chain(*resumed)), list(chain(*following))) == (order[12:], order)


def test_a_stream_of_ones_own_may_hold_one_of_hugging_faces():
    class Wrapper(IterableDataset):
        rows = None

        def __iter__(self):
            return iter(self.rows)

    wrapper = Wrapper()
    wrapper.rows = parquet()
    assert sorted(chain(*epoch(wrapper, 2)[0])) == EVERY[:72]


@pytest.mark.parametrize("kind", ["shuffled parquet", "WebDataset", "recipe"])
def test_a_stream_is_known_by_its_files_wherever_they_are(kind, monkeypatch):
    def fingerprint(folder):
        Path(folder).mkdir()
        monkeypatch.chdir(folder)
        return data_fingerprint(KINDS[kind]())

    first = fingerprint("here")
    assert fingerprint("there") == first
    FILES.append(FILES[0])
    try:
        assert fingerprint("more") != first
    finally:
        FILES.pop()


def test_a_collate_fn_that_mixes_a_validation_stream_is_pointed_out():
    def mixed(rows):
        return {"id": torch.tensor([row["id"] for row in rows])[torch.randperm(len(rows))]}

    stream, collate = load(from_files).train, Collate.shared(mixed)
    _, notices = on_cores(stream, 1, lambda feed: list(feed.in_order(None)), collate=collate)
    assert "collate_fn draws random numbers" in notices


def test_a_state_comes_back_from_json_as_it_was():
    state = {1: (random.getstate(), b"\0", {2.5}), "numpy": np.random.get_state()[1]}
    state["torch"] = torch.get_rng_state()
    stream = Counted()
    stream.state_dict = lambda: state
    back = plain_to_state(json.loads(json.dumps(iterator_state_at(3, stream).saved)))
    assert back[1] == state[1]
    torch.testing.assert_close([back["numpy"], back["torch"]], [state["numpy"], state["torch"]])
    state["object"] = object()
    assert iterator_state_at(3, stream) == (3, None, 0)


def test_shards_give_the_pictures_of_a_folder_through_failing_reads():
    files = image_files(size=(20, 30))
    folder = load("image_folder", root=str(write_files("folder", files)), image_size=8)
    for split in ("train", "val"):
        with webdataset.TarWriter(f"{split}-0.tar") as shard:
            for name in sorted(name for name in files if name.startswith(split)):
                label = folder.classes.index(name.split("/")[1])
                shard.write({"__key__": name[:-4], "png": files[name], "json": {"label": label}})
    with object_store() as store:
        fsspec.filesystem("s3").put(["train-0.tar", "val-0.tar"], f"{store.url}/")
        with failing_reads() as cuts:
            splits = load("webdataset", root=store.url, image_size=8)
            cuts += [True, True]
            for stream, expected in ((splits.train, folder.train), (splits.val, folder.val)):
                torch.testing.assert_close(
                    list(stream), [expected[i] for i in range(len(expected))]
                )
            assert not cuts
    assert splits.prepare == folder.prepare


def header_of_the_third(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return tar.getmembers()[4].offset


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda tar, at: tar[:at], "is corrupt"),
        (lambda tar, at: tar[: at + 1700], "is corrupt"),
        (lambda tar, at: tar[:at] + b"garbage" + tar[at + 7 :], "is corrupt"),
        (lambda tar, at: tar[:at] + bytes(1024) + tar[at + 1024 :], "is corrupt"),
        (lambda tar, at: b"<html>Not found</html>", "is corrupt"),
        (lambda tar, at: tar.replace(b"PNG", b"GNP"), "unknown format"),
        (lambda tar, at: tar.replace(b"31\0\0", b"ox\0\0"), "a class's number"),
    ],
)
def test_a_corrupt_shard_is_named(spoil, problem):
    stream = load("webdataset", root=write_shards(), image_size=4).train
    content = Path("train-1.tar").read_bytes()
    Path("train-1.tar").write_bytes(spoil(content, header_of_the_third(content)))
    with pytest.raises(InputError, match=rf"train-1\.tar.*{problem}"):
        list(stream)


def test_shards_are_split_by_their_names_alone():
    with pytest.raises(InputError, match="name some shards for validation"):
        load("webdataset", root=write_shards(), val_fraction=0.1)


def test_shards_take_a_transform():
    def crop(image, training):
        return image.crop((0, 0, 6, 6)) if training else image.resize((5, 5))

    write_shards("train"), write_shards("val")
    splits = load("webdataset", root=".", transform=crop)
    assert [next(iter(s))[0].shape[1:] for s in (splits.train, splits.val)] == [(6, 6), (5, 5)]


@pytest.mark.parametrize("parallel", ["replicas", "spmd"])
def test_a_recipe_trains_on_shards_and_scores_each_picture_once(parallel):
    write_shards("train"), write_shards("val", FILES[1:4])
    result = Trainer(
        model={"name": "mlp", "num_classes": 81},
        data={"name": "webdataset", "root": "*.tar", "image_size": 4, "flip": True},
        **{"cores": 2, "batch_size": 6, "num_workers": 0, "epochs": 2, "parallel": parallel},
    ).fit()
    assert (result.history[-1]["step"], result.metrics["val_examples"]) == (2 * (81 // 12), 27)


def test_a_parquet_stream_trains_on_two_cores_and_resumes_to_the_same_bits(capsys):
    rows = parquet().map(lambda row: {"x": [row["id"] / 81, 1.0], "y": [row["id"] / 40]})

    def fit(steps, folder):
        torch.manual_seed(0)
        return Trainer(
            model=torch.nn.Linear(2, 1),
            data=datasets.IterableDatasetDict(train=rows.shuffle(seed=0, buffer_size=9), test=rows),
            objective=lambda model, batch: (model(batch["x"]) - batch["y"]).square().mean(),
            **{"cores": 2, "batch_size": 6, "num_workers": 0},
            max_steps=steps,
            output_dir=folder,
        ).fit()

    whole, _ = fit(14, "whole"), fit(9, "parts")
    assert_same_weights(fit(14, "parts").model, whole.model, tolerance=0)
    x = torch.tensor([[number / 81, 1.0] for number in EVERY])
    loss = (whole.model(x)[:, 0] - torch.tensor(EVERY) / 40).square().mean().item()
    assert (whole.metrics["val_examples"], whole.metrics["val_loss"]) == (81, pytest.approx(loss))
    assert "drops its last 9 example" in capsys.readouterr().out


@pytest.mark.parametrize("is_padded", [True, False], ids=["padded", "collator"])
def test_a_tokenised_data_set_trains_as_its_docs_make_it(is_padded):
    tokenizer, texts = hf_cases.tokenizer(), hf_cases.sentences(16, 6, seed=0)
    columns = {"text": texts, "label": ["no", "yes", "maybe", "no"] * 4, "idx": range(16)}
    columns |= {"note": [None, "a"] * 8, "spans": [[1] * (n % 3) for n in range(16)]}
    padding = {"padding": "max_length", "max_length": 8}
    rows = datasets.Dataset.from_dict(columns).class_encode_column("label")
    rows = rows.map(
        lambda row: tokenizer(row["text"], **padding if is_padded else {}), batched=True
    )
    collate = None if is_padded else transformers.DataCollatorWithPadding(tokenizer, **padding)
    trainer = Trainer(
        model={"name": "hf_classifier", "args": hf_cases.BERT},
        data={"name": datasets.DatasetDict(train=rows, validation=rows), "collate_fn": collate},
        batch_size=8,
    )
    result = trainer.fit()
    inputs = tokenizer(texts, return_tensors="pt", **padding)
    expected = result.model.eval()(**inputs, labels=torch.tensor(rows["label"]))
    assert result.metrics["val_loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
    assert expected.logits.shape == (16, 3)
    if is_padded:
        predicted = trainer.predict(rows.remove_columns("label"))
        torch.testing.assert_close(predicted["logits"], expected.logits.detach())
