"""All the checks of this machine, cheapest first."""

import os
from collections.abc import Iterator
from itertools import chain

from xlatrain.doctor.checks import Check
from xlatrain.doctor.holders import examine_chips
from xlatrain.doctor.packages import examine_packages
from xlatrain.doctor.settings import examine_settings
from xlatrain.doctor.trial import try_all_reduce
from xlatrain.tpu.chips import Chip

# The fewest that have an all-reduce.
_CPU_CORES = 2


def examine_host(chips: list[Chip]) -> Iterator[Check]:
    device, can_run = "tpu" if chips else "cpu", True
    for check in chain(
        examine_chips(chips), examine_settings(os.environ), examine_packages(device)
    ):
        can_run &= check.status != "error"
        yield check
    if can_run:
        yield try_all_reduce(device, sum(chip.cores for chip in chips) or _CPU_CORES)
    else:
        yield Check("all-reduce", "warning", "Not tried, because of the errors above.")
