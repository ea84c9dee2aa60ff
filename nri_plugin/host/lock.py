"""One daemon or `reset` to a node: two that set one cpuset would make the runtime fail every creation."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from nri_plugin.host.files import RUN_FOLDER

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


@asynccontextmanager
async def node_lock(host_root: Path, on_wait: Callable[[str], None]) -> AsyncIterator[None]:
    """Wait for any other holder to exit. `on_wait` gets the reason at each try, and may raise to give up."""
    folder = host_root / RUN_FOLDER
    with ExitStack() as stack:
        try:
            while rival := _take(folder, stack):
                on_wait(f"another nri-topology daemon, or `reset`, is running on this node (it {rival})")
                await asyncio.sleep(POLL_SECONDS)
        except OSError as error:
            log.warning("cannot tell whether another daemon runs on this node: %s", error)
        yield


def _take(folder: Path, held: ExitStack) -> str:
    """Add the locks to `held`, or else return how their other holder shows."""
    if sys.platform == "win32":
        return ""
    import fcntl

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The first release shows only by its admin socket, or by a lock on the folder.
    with socket.socket(socket.AF_UNIX) as probe, ExitStack() as attempt:
        for path, create in ((folder / "daemon.lock", os.O_CREAT | os.O_NOFOLLOW), (folder, 0)):
            descriptor = os.open(path, os.O_RDONLY | create, 0o600)
            attempt.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return f"holds {path}"
        probe.setblocking(False)
        admin = os.fsencode(folder / "admin.sock")
        if len(admin) < 108 and probe.connect_ex(admin) == 0:
            return "answers on the admin socket"
        held.push(attempt.pop_all())
    return ""
