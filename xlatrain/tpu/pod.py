"""How many hosts a TPU slice has, from where torch_xla's `get_worker_ips` looks."""

import os
from contextlib import suppress

_SECONDS = 5


def count_hosts() -> int:
    """Call this only on a host with chips, as it may ask that host's metadata server."""
    if os.getenv("TPU_SKIP_MDS_QUERY"):
        return len(os.getenv("TPU_WORKER_HOSTNAMES", "").split(","))
    import requests

    server = os.getenv("GCE_METADATA_HOST", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/worker-network-endpoints"
    with suppress(requests.RequestException):
        answer = requests.get(url, headers={"Metadata-Flavor": "Google"}, timeout=_SECONDS)
        answer.raise_for_status()
        return len(answer.text.split(","))
    return 1  # If that is wrong, XLA starts another number of cores, and the run says so.
