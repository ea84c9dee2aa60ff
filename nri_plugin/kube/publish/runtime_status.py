"""Whether the node is connected to its runtime, which decides what it may publish."""

import time

from nri_plugin.model.outputs import Notice, Topic

# A restart takes less than this, and is not worth closing the node for.
START_SECONDS = 10.0


class RuntimeStatus:
    """Follows the runtime's notices. A starting daemon is neither `connected` nor `lost`."""

    def __init__(self) -> None:
        self.connected = False
        self._lost_from = time.monotonic() + START_SECONDS

    def noticed(self, notice: Notice) -> None:
        """A deliberate reconnection brings no notice unless it fails, so it does not count as a loss."""
        if notice.topic is Topic.RUNTIME:
            self.connected, self._lost_from = notice.ok, time.monotonic()

    @property
    def lost(self) -> bool:
        return not self.connected and time.monotonic() >= self._lost_from
