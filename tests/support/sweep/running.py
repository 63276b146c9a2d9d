"""Runs the samples in a forked process, and starts another wherever one dies."""

import gc
import multiprocessing
import signal
import time
import warnings
from collections import defaultdict
from functools import partial

import torch

from sweep.comparing import ORDERS, Reference, derivatives
from xlatrain.errors import InputError

MATCHES, FALLS_BACK, REFUSED = "matches", "falls back", "refused"
# An error in the compiler names no line of the user's, so it counts with the crashes.
DIFFERS, CRASHES = "differs", "crashes"
OUTCOMES = MATCHES, FALLS_BACK, REFUSED, DIFFERS, CRASHES

_SAMPLES_IN_A_PROGRAM = 64
_PATIENCE_SECONDS = 40  # Of CPU time, after which a sample counts as a crash.


def sweep(subjects, runtime, setting):
    """Yields each subject's name, its seconds, and `{case: (outcome, detail)}`.

    `setting()` is the context in which a sample is traced.
    """
    waiting = dict(subjects)
    # For each subject: the labels of samples that ended a process, and None if a program did.
    fatal = defaultdict(set)
    forking = multiprocessing.get_context("fork")
    while waiting:
        reader, writer = forking.Pipe(duplex=False)
        child = forking.Process(target=_work, args=(waiting, runtime, setting, fatal, writer))
        child.start()
        writer.close()
        place = None
        try:
            while True:
                kind, name, *rest = reader.recv()
                if kind == "at":
                    place = name, rest[0]
                else:
                    del waiting[name]
                    place = None
                    yield name, *rest
        except EOFError:
            if waiting and (place is None or place[1] in fatal[place[0]]):
                raise RuntimeError(f"The sweep itself failed at {next(iter(waiting))}.") from None
            if waiting:
                fatal[place[0]].add(place[1])
        finally:
            child.kill()
            child.join()


def _work(subjects, runtime, setting, fatal, line):
    warnings.simplefilter("ignore")
    torch.autograd.set_multithreading_enabled(False)
    gc.freeze()  # Searching PyTorch's tables of samples for garbage is slow.
    for name, samples in subjects.items():
        start = time.process_time()

        def announce(label, name=name):
            signal.setitimer(signal.ITIMER_PROF, _PATIENCE_SECONDS)
            line.send(("at", name, label))

        references = [r for r in map(Reference, samples()) if r.results]
        outcomes = {}
        for reference in references:
            if reference.sample.label in fatal[name]:
                outcomes |= _all_orders(reference, 0, CRASHES, "it ends the process")
        references = [r for r in references if r.sample.label not in fatal[name]]
        size = 1 if None in fatal[name] else _SAMPLES_IN_A_PROGRAM
        for i in range(0, len(references), size):
            outcomes |= _run(references[i : i + size], runtime, setting, announce)
        line.send(("done", name, time.process_time() - start, outcomes))


def _run(references, runtime, setting, announce):
    outcomes, started, traces = {}, [], {}
    for reference in references:
        announce(reference.sample.label)
        given = runtime.backend.upload((reference.sample.tensors, reference.directions))
        derive = partial(_derive, reference.sample, runtime.backend.device(), setting)
        order = 0
        try:
            for promise, has_left in runtime.start(derive, given, len(reference.results)):
                if order == 0 and not has_left and (trace := runtime.fingerprint(promise)):
                    traces[reference.sample.label] = trace
                    if trace == traces.get(reference.sample.repeats):
                        break
                started.append((promise, reference, order, FALLS_BACK if has_left else MATCHES))
                order += 1
        except Exception as error:
            # A TypeError, say, would be a correction's own fault.
            is_refusal = isinstance(error, RuntimeError | IndexError | InputError)
            outcome = REFUSED if is_refusal else CRASHES
            outcomes |= _all_orders(reference, order, outcome, _first_line(error))

    announce(references[0].sample.label if len(references) == 1 else None)
    try:
        found = runtime.finish([promise for promise, *_ in started])
    except Exception as error:
        if len(references) == 1:
            return _all_orders(references[0], 0, CRASHES, _first_line(error))
        half = len(references) // 2
        run = partial(_run, runtime=runtime, setting=setting, announce=announce)
        return run(references[:half]) | run(references[half:])
    for results, (_, reference, order, outcome) in zip(found, started, strict=True):
        count = len(reference.results[order])
        difference = reference.difference(order, results[:count])
        if any(failed.any() for failed in results[count:]):
            difference = "a device-side assert fails, where PyTorch raises nothing"
        outcomes[_case(reference, order)] = (DIFFERS, difference) if difference else (outcome, "")
    return outcomes


def _derive(sample, device, setting, tensors, directions):
    orders = derivatives(sample, device, tensors, directions)
    while True:
        with setting() as step:
            results = [_downcast(result) for result in next(orders)]
        yield [*results, *step.asserts.values()] if step else results


def _downcast(tensor):
    """No TPU has complex128, so a step neither keeps nor returns one."""
    return tensor.cfloat() if tensor.dtype == torch.complex128 else tensor


def _case(reference, order):
    return f"{reference.sample.label}: {ORDERS[order]}"


def _all_orders(reference, first, outcome, detail):
    orders = range(first, len(reference.results))
    return {_case(reference, order): (outcome, detail) for order in orders}


def _first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:240]
