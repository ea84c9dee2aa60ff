"""Undoes what the daemon set on the host."""

import asyncio
import time
from contextlib import closing
from pathlib import Path

from nri_plugin.host.cgroup.tree import HOST_FAULTS, HostError
from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controllers.quiet.controller import Parts
from nri_plugin.host.earlier_values import EarlierValues, Purpose
from nri_plugin.model.outputs import QUIET_KINDS


class ResetFailed(Exception):
    """Something is still set. Its note is kept, so `reset` can be run again."""

    def __init__(self, done: list[str], failures: list[str]) -> None:
        super().__init__("\n".join(failures))
        self.done = done


async def reset(host_root: Path, wait: float = 0) -> list[str]:
    """Says what it did, after waiting up to `wait` seconds for the daemon to exit. Raises ResetFailed."""
    done: list[str] = []
    failures: list[str] = []
    with closing(CgroupWriter(host_root)) as settings, closing(Parts(host_root)) as quiet:
        try:
            if not (_exists(settings.notes.path) or _exists(quiet.notes.path)):
                return done
            if not await _daemon_has_gone(settings.notes, wait):
                raise HostError("the daemon is still running and would set it all again: stop it first")
        except HOST_FAULTS as error:
            raise ResetFailed(done, [str(error)]) from error
        for outcome in quiet.keep(None, QUIET_KINDS).values():
            done += outcome.undone
            failures += [cause for cause in outcome.stuck if cause not in failures]
        try:
            noted = [(purpose, cgroup) for purpose in Purpose for cgroup in settings.notes.of(purpose)]
        except HOST_FAULTS as error:
            raise ResetFailed(done, [*failures, str(error)]) from error
        for purpose, cgroup in noted:
            try:
                if line := await settings.put_back(purpose, cgroup):
                    done.append(line)
            except HOST_FAULTS as error:
                failures.append(f"cannot put back {cgroup}: {error}")
    if failures:
        raise ResetFailed(done, failures)
    return done


def _exists(path: Path) -> bool:
    """Unlike Path.exists, raises if it cannot tell."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True


async def _daemon_has_gone(notes: EarlierValues, wait: float) -> bool:
    deadline = time.monotonic() + wait
    while not notes.try_lock(exclusive=True):
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(0.2)
    return True
