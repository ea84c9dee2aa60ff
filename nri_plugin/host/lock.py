"""One daemon to a node: two that set the same cpuset would make the runtime fail every creation."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from nri_plugin.host.earlier_values import EarlierValues
from nri_plugin.model.outputs import Notice, Topic

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


@asynccontextmanager
async def sole_daemon(host_root: Path, notice: Callable[[Notice], None]) -> AsyncIterator[None]:
    """Waits for any other daemon to exit, as the old one will in an upgrade."""
    path = EarlierValues(host_root).path.with_name("daemon.lock")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            while rival := _rival(lock, path, host_root):
                text = f"not registering: {rival}, and two would make the runtime fail every creation"
                notice(Notice(Topic.RUNTIME, False, f"{text}; waiting for it to exit"))
                await asyncio.sleep(POLL_SECONDS)
        except OSError as error:
            log.warning("cannot tell whether another daemon runs on this node: %s", error)
        yield


def _rival(lock: int, path: Path, host_root: Path) -> str:
    import fcntl  # Windows has none

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return f"another nri-topology daemon is running on this node (it holds {path})"
    # Release 0.1 takes no such lock. It shows by its admin socket, or by its hold on the notes.
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        admin = os.fsencode(path.with_name("admin.sock"))
        if len(admin) < 108 and probe.connect_ex(admin) == 0:
            return "another nri-topology daemon is running on this node (it answers on the admin socket)"
    with closing(EarlierValues(host_root)) as notes:
        if not notes.try_lock(exclusive=True):
            return (
                f"another nri-topology daemon, or `reset`, is running on this node (it holds {path.parent})"
            )
    return ""
