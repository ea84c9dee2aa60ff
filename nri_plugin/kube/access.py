"""The parts of API access that need no HTTP client: failures, retries, and loading the client."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential, wait_random

from nri_plugin.formats.kinds import Resource

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api


log = logging.getLogger(__name__)

MAX_RETRY_AFTER = 300.0
BACKOFF = wait_exponential(0.25, max=15) + wait_random(0, 0.25)

UNREADABLE = 200  # as a failure's status: the call succeeded, but its answer cannot be decoded


def api_is_configured() -> bool:
    return bool(os.environ.get("KUBECONFIG") or os.environ.get("KUBERNETES_SERVICE_HOST"))


def open_api() -> Api:
    """Load the client. It blocks, so the daemon calls it in a thread. Raises ApiFailure."""
    import anyio

    from nri_plugin.kube.client import Api

    # httpx would load anyio's backend at its first request, on the loop that answers the runtime.
    with suppress(RuntimeError):  # this thread has a loop already
        anyio.run(anyio.sleep, 0)
    return Api()


def keep_trying(what: str, worth_it: Callable[[ApiFailure], bool] = lambda failure: True) -> AsyncRetrying:
    """Return a caller that retries until success, backs off as the server asks, and warns once."""

    def wait(attempt: RetryCallState) -> float:
        failure = attempt.outcome and attempt.outcome.exception()
        assert isinstance(failure, ApiFailure)
        if attempt.attempt_number == 1:
            log.warning("cannot %s, and will keep trying: %s", what, failure)
        return max(BACKOFF(attempt), min(failure.retry_after, MAX_RETRY_AFTER))

    return AsyncRetrying(
        retry=retry_if_exception(lambda error: isinstance(error, ApiFailure) and worth_it(error)), wait=wait
    )


async def withdraw(api: Api, resource: Resource, name: str) -> None:
    """Delete an object that we no longer publish."""
    try:
        delete = keep_trying(f"delete the {resource.kind}", lambda failure: failure.passing)
        await delete(api.delete, resource, name)
    except ApiFailure as failure:
        if failure.status != 404:
            log.warning("the %s is left behind, out of date: %s", resource.kind, failure)


class ApiFailure(Exception):
    """A call that the API server turned down or did not answer."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if there was no answer
        self.retry_after = retry_after

    @property
    def passing(self) -> bool:
        """Whether the same request may do better later."""
        return self.status in (0, 401, 408, 429) or self.status >= 500
