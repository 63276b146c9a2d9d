"""JSON that every parser reads: NaN and the infinities become null."""

import json
from typing import Any


def dumps(value: Any, indent: int | None = None) -> str:
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)
