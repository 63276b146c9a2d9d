"""What a worker tells the watchdog of its long phases."""

from types import SimpleNamespace

from xlatrain.worker.identity import Rank, Worker


def test_a_phase_goes_on_after_one_inside_it_ends():
    events, hardware = [], SimpleNamespace(replicas=1, cores=1)
    worker = Worker(Rank(0, 0, 1), hardware, SimpleNamespace(send=events.append), None, None, None)
    with worker.patiently("generating"):
        with worker.long_phase("compiling"):
            assert events[-1].name == "compiling"
        assert events[-1].name == "generating"
    assert events[-1].name is None
