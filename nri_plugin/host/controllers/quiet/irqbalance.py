"""Has irqbalance leave quiet CPUs alone, through the socket that its own console uses."""

import socket
from itertools import pairwise
from pathlib import Path

from nri_plugin.host.cgroup.tree import CgroupTree
from nri_plugin.host.controllers.quiet.base import NEEDS_ACCESS, Changed, QuietNotes, parse_mask
from nri_plugin.host.errors import HostError
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_TIMEOUT = 2.0
_MAX_ANSWER_BYTES = 1 << 20
_OLD_COMMAND_BYTES = 500  # all that irqbalance reads, up to 1.9.4


def out_of_reach(host_root: Path) -> bool:
    """Return whether irqbalance runs with no socket that we can see, and so will move interrupts back."""
    return CgroupTree(host_root).exists("/system.slice/irqbalance.service") and not _sockets(host_root)


class Irqbalance:
    """irqbalance's banned CPUs. It forgets ours when it restarts, and its socket then has a new name."""

    def __init__(self, host_root: Path, notes: QuietNotes) -> None:
        self._host_root = host_root
        self._notes = notes

    def ban(self, quiet: CpuSet) -> None:
        """Ban these CPUs, beside those that it bans of its own accord. Raises HostError."""
        if quiet and out_of_reach(self._host_root):
            raise HostError(
                f"its socket is not in /run/irqbalance; {NEEDS_ACCESS}, and a restart after irqbalance's"
            )
        running = set()
        for path in _sockets(self._host_root):
            try:
                self._ban(path, quiet)
                running.add(path.name)
            except (ConnectionRefusedError, FileNotFoundError):
                pass  # left by one that was killed
            except (OSError, ValueError) as error:
                raise HostError(f"{path}: {error}") from error
        noted = self._notes.content.irqbalance
        self._notes.update(irqbalance={name: noted[name] for name in noted.keys() & running})

    def _ban(self, path: Path, quiet: CpuSet) -> None:
        others = dict(self._notes.content.irqbalance)
        note = others.pop(path.name, None)
        if not (note or quiet):
            return
        _, found, mask = _ask(path, "setup").rpartition("BANNED ")
        if not found:
            raise ValueError("it would not say which CPUs it bans")
        banned = parse_mask(mask)
        earlier = CpuSet.parse(note.earlier) if note else banned
        wanted = earlier | quiet
        # It shows a change only after its next scan. Until then the note tells our CPUs from its own.
        told = note.ours == (str(wanted),) if note else wanted == earlier
        if told and wanted == banned == earlier:
            self._notes.update(irqbalance=others)
        elif not (told and quiet <= banned):
            self._notes.update(irqbalance=others | {path.name: Changed(str(earlier), ())})
            try:
                _ask(path, _ban_command(wanted))
            except ConnectionResetError:  # it has read only the start of the list
                _ask(path, _ban_command(_with_short_list(wanted) if quiet else EMPTY))
            self._notes.update(irqbalance=others | {path.name: Changed(str(earlier), (str(wanted),))})


def _ban_command(cpus: CpuSet) -> str:
    """With no CPUs, irqbalance goes back to those of its own configuration."""
    return f"settings cpus {cpus or 'NULL'}"


def _with_short_list(cpus: CpuSet) -> CpuSet:
    """Fill the smallest gaps between these CPUs, until an old irqbalance can read their list."""
    gaps = (range(low + 1, high) for low, high in reversed(list(pairwise(cpus))))
    for gap in sorted(filter(None, gaps), key=len):
        if len(_ban_command(cpus)) < _OLD_COMMAND_BYTES:
            break
        cpus |= CpuSet.of(gap)
    return cpus


def _sockets(host_root: Path) -> list[Path]:
    return sorted((host_root / "run/irqbalance").glob("irqbalance*.sock"))


def _ask(path: Path, command: str) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT)
        connection.connect(str(path))
        # It reads a C string, and takes only root's. The kernel tells it who we are.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        connection.sendall(command.encode() + b"\0")
        with connection.makefile("rb") as answer:
            return answer.read(_MAX_ANSWER_BYTES).decode(errors="replace")
