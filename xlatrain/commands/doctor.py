"""`xlatrain doctor`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from xlatrain.commands._arguments import Commands
from xlatrain.doctor.verdicts import Check
from xlatrain.errors import InputError

if TYPE_CHECKING:
    from xlatrain.doctor.cloud import Node


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("doctor", help="find what would stop a run on this machine")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--full", action="store_true", help="also check results, resuming and speed on all cores"
    )
    remote = parser.add_argument_group("to ask about a Cloud TPU, in place of this machine")
    for option in ("--tpu-name", "--zone", "--project"):
        remote.add_argument(option)
    remote.add_argument("--wait", action="store_true", help="wait until it is ready")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> int:
    from xlatrain.doctor.host import examine_host
    from xlatrain.doctor.packages import versions
    from xlatrain.tpu.chips import find_chips

    chips, names = find_chips(), (arguments.tpu_name, arguments.zone, arguments.project)
    if names == (None, None, None) and not arguments.wait:
        facts: dict[str, Any] = {"versions": versions(), "chips": list(map(asdict, chips))}
        return _report(examine_host(chips, arguments.full), facts, arguments.json)
    if arguments.full:
        raise InputError("--full trains on this machine. For a Cloud TPU, run it on that host.")
    if not all(names):
        raise InputError("To ask about a Cloud TPU, give all of --tpu-name, --zone and --project.")
    node = _ask_the_cloud(arguments, on_tpu=bool(chips))
    return _report([node.check()], {"node": asdict(node)}, arguments.json)


def _ask_the_cloud(arguments: Namespace, on_tpu: bool) -> "Node":
    from xlatrain.doctor import cloud  # It imports requests, which no other start-up needs.

    url = os.getenv("TPU_API_DISCOVERY_URL") or cloud.DISCOVERY_URL
    credentials = cloud.find_credentials(on_tpu)
    client = cloud.connect(arguments.tpu_name, arguments.zone, arguments.project, credentials, url)
    if arguments.wait:
        return cloud.wait_until_ready(client, partial(print, file=sys.stderr))
    return cloud.describe(client)


def _report(checks: Iterable[Check], facts: dict[str, Any], as_json: bool) -> int:
    from xlatrain.runs import strict_json

    done = []
    for check in checks:
        done.append(check)
        if not as_json:
            print(check, flush=True)
    is_ok = all(check.status != "error" for check in done)
    if as_json:
        print(strict_json.dumps({"ok": is_ok, **facts, "checks": list(map(asdict, done))}))
    return 0 if is_ok else 2
