"""The parts of API access that need no HTTP client: failures and retries."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential, wait_random

log = logging.getLogger(__name__)

MAX_RETRY_AFTER = 300.0
BACKOFF = wait_exponential(0.25, max=15) + wait_random(0, 0.25)

UNREADABLE = 200  # as a failure's status: the call succeeded, but its answer cannot be decoded


def api_is_configured() -> bool:
    return bool(os.environ.get("KUBECONFIG") or os.environ.get("KUBERNETES_SERVICE_HOST"))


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
