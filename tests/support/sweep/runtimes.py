"""The runtimes that can be swept. Each is made before the sweep forks, and opens no device then.

`start(derive, given, orders)` traces a sample. For each order it yields a promise, and whether the
step has left the device by then, which is what a note tells of. `finish(promises)` compiles them
as one program, and gives each one's tensors on the CPU. `fingerprint(promise)` is equal for equal
graphs, or None if the runtime cannot tell.
"""

import os
from itertools import islice

from xlatrain.backends import load_backend
from xlatrain.backends.protocols import Untraceable
from xlatrain.tpu.environment import KEEP_NAN
from xlatrain.trees import shapes

os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "PJRT_DEVICE": "CPU", "XLA_COMPILATION_CACHE_SIZE": "32"}
# LLVM's optimizations would take most of the time. XLA's own passes still run.
_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


class TorchXla:
    def __init__(self, keeps_nan):
        flags = f"{_FLAGS} --xla_cpu_use_fusion_emitters=false"
        os.environ["XLA_FLAGS"] = f"{flags} {KEEP_NAN}" if keeps_nan else flags
        self.backend = load_backend("torch_xla")

    def start(self, derive, given, orders):
        from torch_xla.debug.metrics import clear_metrics

        clear_metrics()  # Or each look at them would copy a thousand samples.
        for results in islice(derive(*given), orders):
            yield results, self.backend.lazy.host_reads() > 0

    def fingerprint(self, promise):
        from torch_xla import _XLAC

        if promise and not any(tensor.is_cpu for tensor in promise):
            return _XLAC._get_graph_hash(promise), shapes(promise)
        return None

    def finish(self, promises):
        on_device = [tensor for results in promises for tensor in results if not tensor.is_cpu]
        fetched = iter(self.backend.download(on_device))
        # In the shape that the step's Python saw, which can be another.
        return [
            [t.detach() if t.is_cpu else next(fetched).view(t.shape) for t in p] for p in promises
        ]


class TorchTpu:
    def __init__(self, keeps_nan):
        os.environ["XLA_FLAGS"] = _FLAGS  # Loading the CPU plugin adds the flag that keeps NaN.
        self.backend = load_backend("torch_tpu")

    def start(self, derive, given, orders):
        traced, failure = [], None

        def function(*given):
            for results in islice(derive(*given), orders):
                traced.append([tensor.detach() for tensor in results])
            return traced

        try:
            graph = self.backend.trace(function, *given)
        except (Exception, Untraceable) as error:
            failure, all_orders, orders, traced = error, orders, len(traced), []
            graph = self.backend.trace(function, *given) if orders else None
        for order in range(orders):
            yield (graph, given, order), False
        if isinstance(failure, Untraceable):
            for results in islice(derive(*given), orders, all_orders):
                yield [tensor.detach().cpu() for tensor in results], True
        elif failure:
            raise failure

    def fingerprint(self, promise):
        return None  # One graph holds all the orders.

    def finish(self, promises):
        calls = {promise[0]: promise[1] for promise in promises if isinstance(promise, tuple)}

        def function(*arguments):
            return [graph(*given) for graph, given in zip(calls, arguments, strict=True)]

        found = self.backend.compile(function, *calls.values())(*calls.values()) if calls else []
        found = dict(zip(calls, self.backend.download(found), strict=True))
        return [found[p[0]][p[2]] if isinstance(p, tuple) else p for p in promises]


RUNTIMES = {"torch_xla": TorchXla, "torch_tpu": TorchTpu}
