"""The compiler's answers, kept by the very program that it was given, so none can go stale."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from xlatrain.runs.durable import replacing
from xlatrain.tpu.compiler import Compiled, Source, flags_for
from xlatrain.tpu.runtimes import installed_version
from xlatrain.tpu.specs import Slice


def cached(tpu: Slice, source: Source, compile_now: Callable[[], Compiled]) -> Compiled:
    versions = [installed_version(package) for package in ("xlatrain", "jaxlib", "libtpu")]
    setting = repr((tpu.name, source.donated, source.shardings, versions, flags_for(tpu)))
    home = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(setting.encode() + source.hlo).hexdigest()
    file = home / "xlatrain" / "plans" / f"{digest}.json.gz"
    with suppress(OSError, EOFError, ValueError, TypeError, zlib.error):
        return Compiled(**json.loads(gzip.decompress(file.read_bytes())))
    compiled = compile_now()
    with suppress(OSError), replacing(file) as draft:  # A full disk costs only the cache.
        draft.write_bytes(gzip.compress(json.dumps(asdict(compiled)).encode(), compresslevel=3))
    return compiled
