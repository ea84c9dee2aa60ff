"""Finding the Kubernetes API and bearing with its failures, without loading its client."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential, wait_random

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api


log = logging.getLogger(__name__)

MAX_RETRY_AFTER = 300.0
BACKOFF = wait_exponential(0.25, max=15) + wait_random(0, 0.25)

UNREADABLE = 200  # as a failure's status: the server said yes, in words that make no sense


def api_is_configured() -> bool:
    return bool(os.environ.get("KUBECONFIG") or os.environ.get("KUBERNETES_SERVICE_HOST"))


def open_api() -> Api:
    """Blocks while the client loads, so the daemon calls it in a thread. Raises ApiFailure."""
    from nri_plugin.kube.client import Api

    return Api()


def keep_trying(what: str, worth_it: Callable[[ApiFailure], bool] = lambda failure: True) -> AsyncRetrying:
    """Calls a function until it succeeds, backing off as the server asks, with one warning an outage."""

    def wait(attempt: RetryCallState) -> float:
        failure = attempt.outcome and attempt.outcome.exception()
        assert isinstance(failure, ApiFailure)
        if attempt.attempt_number == 1:
            log.warning("cannot %s, and will keep trying: %s", what, failure)
        return max(BACKOFF(attempt), min(failure.retry_after, MAX_RETRY_AFTER))

    return AsyncRetrying(
        retry=retry_if_exception(lambda error: isinstance(error, ApiFailure) and worth_it(error)), wait=wait
    )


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
