"""Loads the API client, which a node with no API never pays for."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api


def open_api() -> Api:
    """Load the client. It blocks, so the daemon calls it in a thread. Raises ApiFailure."""
    import anyio

    from nri_plugin.kube.client import Api

    # httpx would load anyio's backend at its first request, on the loop that answers the runtime.
    with suppress(RuntimeError):  # this thread has a loop already
        anyio.run(anyio.sleep, 0)
    return Api()
