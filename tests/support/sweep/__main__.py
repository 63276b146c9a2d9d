"""Runs the sweep, or what is left of it, and prints the counts. Exits with 1 on any fault."""

import argparse
import json
import random
import re
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from sweep.fallbacks import accept_fallbacks, known_fallbacks, new_fallbacks
from sweep.running import CRASHES, DIFFERS, FALLS_BACK, OUTCOMES, sweep
from sweep.runtimes import RUNTIMES
from sweep.samples import COSTLY, MANY, SLOW, subjects
from xlatrain.compiled.context import step_context


def read(path):
    """Each subject's latest outcomes."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {row["name"]: row["outcomes"] for row in rows}


def faults(name, outcomes, fallbacks):
    found = {case: found for case, found in outcomes.items() if found[0] in (DIFFERS, CRASHES)}
    new = new_fallbacks(name, outcomes, fallbacks)
    return found | {case: (FALLS_BACK, "it is not in the list of known ones") for case, *_ in new}


def main():
    parser = argparse.ArgumentParser(prog="python -m sweep")
    parser.add_argument("results", type=Path, help="a file of JSON lines, which is added to")
    parser.add_argument("--runtime", choices=RUNTIMES, default="torch_xla")
    parser.add_argument("--bare", action="store_true", help="without xlatrain's corrections")
    parser.add_argument("--only", help="a pattern over names; by default, all that have no result")
    parser.add_argument("--slice", type=int, help="so many subjects, always the same")
    parser.add_argument("--most", type=int, default=MANY, help="samples of each dtype")
    parser.add_argument("--again", action="store_true", help="also those that had a fault")
    parser.add_argument("--cases", default="", help="a pattern that a sample's label must hold")
    parser.add_argument("--own-loop", action="store_true", help="without the trainer's XLA flags")
    parser.add_argument("--accept-fallbacks", action="store_true", help="list the new as known")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    runtime = RUNTIMES[arguments.runtime](keeps_nan=not arguments.own_loop)
    fallbacks = known_fallbacks(arguments.runtime)

    known, chosen = read(arguments.results), subjects(arguments.most, arguments.cases)
    if arguments.slice:
        cheap = sorted(name for name in chosen if not COSTLY(name) and not SLOW(name))
        chosen = {name: chosen[name] for name in random.Random(0).sample(cheap, arguments.slice)}
    if arguments.only:
        chosen = {n: s for n, s in chosen.items() if re.fullmatch(arguments.only, n)}
    else:
        done = [n for n in known if not (arguments.again and faults(n, known[n], fallbacks))]
        chosen = {n: s for n, s in chosen.items() if n not in done}
    setting = nullcontext if arguments.bare else partial(step_context, None)
    for name, seconds, outcomes in sweep(chosen, runtime, setting):
        with arguments.results.open("a") as file:
            print(json.dumps({"name": name, "seconds": seconds, "outcomes": outcomes}), file=file)

    known = read(arguments.results)
    if arguments.accept_fallbacks:
        accept_fallbacks(arguments.runtime, known)
        fallbacks = known_fallbacks(arguments.runtime)
    at_fault = {name: faults(name, cases, fallbacks) for name, cases in known.items()}
    for name, cases in at_fault.items():
        for case, (outcome, detail) in list(cases.items())[:3]:
            print(f"{name} {case}: {outcome}: {detail}")
    counts = Counter(outcome for cases in known.values() for outcome, _ in cases.values())
    print(f"{len(known)} operations and modules, {counts.total()} cases")
    for outcome in OUTCOMES:
        names = sum(any(o == outcome for o, _ in cases.values()) for cases in known.values())
        print(f"{outcome:>12}: {counts[outcome]} cases, in {names}")
    return int(any(at_fault.values()))


if __name__ == "__main__":
    raise SystemExit(main())
