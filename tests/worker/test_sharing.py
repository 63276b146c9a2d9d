"""Values that a process's cores make once."""

import threading
from concurrent.futures import ThreadPoolExecutor

from xlatrain.worker.sharing import Once, SharedValues


def test_a_slow_core_gets_an_earlier_value_while_a_later_one_is_being_made():
    shared, is_making, slow_has_it = SharedValues(), threading.Event(), threading.Event()
    fast, slow = Once(shared), Once(shared)
    fast(lambda: "first")
    with ThreadPoolExecutor(1) as thread:
        later = thread.submit(fast, lambda: is_making.set() or slow_has_it.wait(30))
        is_making.wait()
        assert slow(lambda: "made again") == "first"
        slow_has_it.set()
        assert later.result() is slow(lambda: "made again") is True
