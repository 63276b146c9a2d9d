"""The host all-gather between cores that are processes, as on a TPU."""

import json
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager

CORE = """
import json, os, sys
from xlatrain.worker.all_gather import HostAllGather

name, ordinal, cores = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
all_gather = HostAllGather("\\0" + name, b"key", ordinal, cores)
"""


@contextmanager
def cores(count, script):
    """By ordinal. Core 0, which the others connect to, is started last."""
    name = f"xlatrain-test-{secrets.token_hex(8)}"
    with ExitStack() as stack:
        started = []
        for ordinal in reversed(range(count)):
            command = [sys.executable, "-c", CORE + script, name, str(ordinal), str(count)]
            core = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            started.insert(0, stack.enter_context(core))
            stack.callback(core.kill)
        yield started


def test_every_process_gets_every_value_in_order_round_after_round():
    script = """
rounds = [all_gather(100 * round_ + ordinal) for round_ in range(50)]
large = all_gather(bytes([ordinal]) * 1_000_000)
print(json.dumps([rounds, [[len(value), *set(value)] for value in large]]))
"""
    rounds = [[100 * round_ + ordinal for ordinal in range(8)] for round_ in range(50)]
    large = [[1_000_000, ordinal] for ordinal in range(8)]
    with cores(8, script) as started:
        assert [json.loads(core.stdout.read()) for core in started] == [[rounds, large]] * 8


def test_no_process_leaves_before_all_have_come():
    script = """
for round_ in range(20):
    open(f"{round_}-{ordinal}", "w").close()
    all_gather(None)
    assert all(os.path.exists(f"{round_}-{other}") for other in range(cores))
"""
    with cores(4, script) as started:
        assert [core.wait() for core in started] == [0] * 4


def test_the_death_of_one_process_leaves_none_waiting():
    script = """
all_gather(None)
if ordinal == 1:
    os.kill(os.getpid(), 9)
all_gather(None)
"""
    with cores(3, script) as (hub, _, other):
        for core in (hub, other):
            assert b"RunError: Another core's process ended" in core.stdout.read()
