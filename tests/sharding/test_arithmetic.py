"""Who reads, holds and writes what, for any number of hosts and cores. Nothing here starts XLA."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from xlatrain.data.loading.sampling import evaluation_indices, training_indices
from xlatrain.errors import InputError
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.stored import Team
from xlatrain.sharding.mesh import Mesh, fully_sharded, mesh_axes, specs_by_rule
from xlatrain.sharding.shards import Shards, region
from xlatrain.worker.all_gather import HostAllGather, free_address
from xlatrain.worker.identity import Rank

quickly = settings(derandomize=True, deadline=None, max_examples=60)


@st.composite
def pods(draw, most=4):
    """Each host's ordinals, assigned in any order, as a TPU's may be."""
    hosts, each = 2 ** draw(st.integers(0, most)), 2 ** draw(st.integers(0, 3))
    order = draw(st.permutations(range(hosts * each)))
    return [order[host * each : (host + 1) * each] for host in range(hosts)]


@st.composite
def meshes(draw, most=4):
    """One for each host."""
    hosts = draw(pods(most))
    cores = sum(map(len, hosts))
    model = 2 ** draw(st.integers(0, cores.bit_length() - 1))
    return [Mesh.of({"model": model}, hosts, host) for host in range(len(hosts))]


@quickly
@given(pods())
def test_one_core_writes_and_one_on_each_host_downloads(hosts):
    host_of = {ordinal: f"host {host}" for host, mine in enumerate(hosts) for ordinal in mine}
    callers = [host_of[ordinal] for ordinal in range(len(host_of))]
    ranks = [[Rank.among(callers, ordinal) for ordinal in mine] for mine in hosts]
    writers = [rank for mine in ranks for rank in mine if rank.is_master]
    assert len(writers) == 1
    assert writers[0].leads_host
    assert [sum(rank.leads_host for rank in mine) for mine in ranks] == [1] * len(hosts)


@quickly
@given(pods(), st.integers(1, 3), st.integers(1, 2), st.integers(1, 900))
def test_replicas_read_each_example_once(hosts, batch_size, accumulate, more):
    ordinals = [ordinal for mine in hosts for ordinal in mine]
    cores = len(ordinals)
    whole = cores * batch_size * accumulate
    examples = whole + more
    shares = [training_indices(examples, 0, 42, o, cores, accumulate, batch_size) for o in ordinals]
    steps = torch.stack(shares, 1).flatten(1)
    assert len(steps) == examples // whole
    for step, expected in zip(steps, reference.global_batches(examples, whole), strict=False):
        assert sorted(step.tolist()) == sorted(expected.tolist())
    scored = [b for o in ordinals for b in evaluation_indices(more, None, o, cores, batch_size)]
    assert sorted(torch.cat(scored).tolist()) == list(range(more))


@quickly
@given(meshes(), st.integers(1, 3))
def test_under_spmd_each_host_reads_just_the_rows_that_its_cores_hold(by_host, batch_size):
    whole = batch_size * by_host[0].cores
    rows = {}
    for mesh in by_host:
        index, parts = mesh.data_share
        read = training_indices(3 * whole, 0, 42, index, parts, 1, whole // parts)[0, 0]
        (length,) = mesh.shard_shape([whole], ("data",))
        held = {start + i for (start,) in mesh.corners([whole], ("data",)) for i in range(length)}
        assert held == set(range(index * len(read), (index + 1) * len(read)))
        for row, example in zip(sorted(held), read.tolist(), strict=True):
            assert rows.setdefault(row, example) == example
    assert sorted(rows.values()) == sorted(
        next(reference.global_batches(3 * whole, whole)).tolist()
    )


def shards_of(tensor, mesh, spec):
    shape = mesh.shard_shape(tensor.shape, spec)
    held = {corner: tensor[region(corner, shape)] for corner in mesh.corners(tensor.shape, spec)}
    held = {corner: shard for corner, shard in held.items() if shard.numel()}
    return Shards(tuple(tensor.shape), tensor.dtype, shape, held)


@settings(quickly, max_examples=15)
@given(meshes(most=2), st.integers(1, 9), st.integers(1, 40))
def test_hosts_write_each_shard_once_and_any_reader_gets_the_whole(by_host, rows, columns):
    specs = {"both": ("model", "data"), "shared": ("model", None), "rows": ("data", None)}
    tensors = {name: torch.randn(rows, columns) for name in [*specs, "whole"]}
    address, key = free_address("127.0.0.1"), secrets.token_bytes(8)

    def save(mesh):
        mine = tensors | {name: shards_of(tensors[name], mesh, s) for name, s in specs.items()}
        team = Team(HostAllGather(address, key, mesh.host, len(by_host)).branch(), mesh.host)
        store = CheckpointStore(RunFolder(folder), 1, team)
        for step in (1, 2):
            store.save(Checkpoint(step, mine, {"host": mesh.host}))

    with TemporaryDirectory() as folder, ThreadPoolExecutor(len(by_host)) as hosts:
        list(hosts.map(save, by_host))
        files = Path(folder).rglob("*.safetensors")
        assert (
            sum(t.numel() for file in files for t in load_file(file).values()) == 4 * rows * columns
        )
        found = CheckpointStore(RunFolder(folder), 1).latest(pytest.fail)
    assert (found.step, found.meta) == (2, {"host": 0})
    torch.testing.assert_close(found.tensors, tensors, atol=0, rtol=0)


def test_the_first_rule_decides_and_covers_a_modules_bias():
    shapes = {"a.weight": (8, 4), "a.bias": (8,), "b.weight": (4, 8), "b.bias": (4,), "c": (2, 2)}
    assert specs_by_rule(shapes, {"b": [None, "model"], "*.*": ["model"]}) == {
        "a.weight": ("model", None),
        "a.bias": ("model",),
        "b.weight": (None, "model"),
        "b.bias": (None,),
    }


@pytest.mark.parametrize(
    ("shape", "spec", "expected"),
    [
        ((50257, 768), (None, None), (None, "data")),
        ((16, 64), (None, None), (None, "data")),
        ((16, 64), (None, "model"), ("data", "model")),
        ((7, 3, 3, 1), (None,) * 4, ("data", None, None, None)),
        ((4096,), (None,), (None,)),
    ],
)
def test_fsdp_splits_the_dimension_that_needs_the_least_padding(shape, spec, expected):
    assert fully_sharded(shape, spec, Mesh.of({"model": 2}, [range(16)])) == expected


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: mesh_axes({"model": 3}, 8), "data 2 x model 3, but the run has 8 cores"),
        (lambda: mesh_axes({"model": 4}, 24, hosts=4), "which 4 hosts cannot share"),
        (lambda: specs_by_rule({"fc.bias": (4,)}, {"fc": [None, "x"]}), "at most 1 dimension"),
        (lambda: specs_by_rule({"fc.bias": (4,)}, {"fd": ["x"]}), "nearest name is 'fc'"),
    ],
)
def test_a_mesh_or_a_rule_that_does_not_fit_is_refused(work, message):
    with pytest.raises(InputError, match=message):
        work()
