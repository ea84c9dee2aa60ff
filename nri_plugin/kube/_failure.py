"""How a call to the Kubernetes API can fail."""

UNREADABLE = 200  # as a failure's status: the server said yes, in words that make no sense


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
