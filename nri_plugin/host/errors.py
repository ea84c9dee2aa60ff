"""How a change to the host can fail."""


class HostError(Exception):
    """The host would not do what we asked. The message says why."""


class TurnedDown(HostError):
    """The host said no, so it is certain that nothing has changed."""
