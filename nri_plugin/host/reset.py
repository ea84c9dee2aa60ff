"""Undoes what the daemon set on the host."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controllers.quiet.controller import Parts
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.outputs import QUIET_KINDS


@dataclass
class Undoing:
    """What `reset` put back, and what it could not. The latter keeps its note, for the next try."""

    done: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


async def reset_host(host_root: Path) -> Undoing:
    result = Undoing()
    with closing(CgroupWriter(host_root)) as settings, closing(Parts(host_root)) as quiet:
        for outcome in quiet.keep(None, QUIET_KINDS).values():
            result.done += outcome.undone
            result.failures += [cause for cause in outcome.stuck if cause not in result.failures]
        try:
            noted = [(purpose, cgroup) for purpose in Purpose for cgroup in settings.notes.of(purpose)]
        except HOST_FAULTS as error:
            noted = []
            result.failures.append(str(error))
        for purpose, cgroup in noted:
            try:
                if line := await settings.put_back(purpose, cgroup):
                    result.done.append(line)
            except HOST_FAULTS as error:
                result.failures.append(f"cannot put back {cgroup}: {error}")
    return result
