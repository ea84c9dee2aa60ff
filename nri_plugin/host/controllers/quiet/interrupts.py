"""Keeps device interrupts off quiet CPUs."""

import errno
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nri_plugin.host.controllers.quiet.base import (
    NEEDS_ACCESS,
    Changed,
    Outcome,
    QuietNotes,
    format_mask,
    parse_mask,
    read,
    write,
)
from nri_plugin.host.controllers.quiet.irqbalance import Irqbalance
from nri_plugin.host.errors import HostError
from nri_plugin.host.files import read_file, write_file
from nri_plugin.model.outputs import DesiredHost, QuietCpus
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_DEFAULT = "default"  # stands for the interrupts that drivers have yet to ask for
_MAX_NAMES = 4


class Interrupts:
    """The affinities under /proc/irq. While any CPU is quiet each has a note, so one without is new."""

    def __init__(self, host_root: Path, notes: QuietNotes) -> None:
        self._root = host_root / "proc/irq"
        self._default_file = self._root / "default_smp_affinity"
        self._online_file = host_root / "sys/devices/system/cpu/online"
        self._nodes = host_root / "sys/devices/system/node"
        self._notes = notes
        self._irqbalance = Irqbalance(host_root, notes)

    def apply(self, containers: Sequence[QuietCpus], desired: DesiredHost | None) -> Outcome:
        outcome = Outcome()
        quiet = CpuSet.union((each.cpus | each.idle_siblings) - each.housekeeping for each in containers)
        not_banned = ""
        try:
            self._irqbalance.ban(quiet)
        except HostError as error:
            not_banned = f"irqbalance may move interrupts back: {error}"
            outcome.failures += [] if quiet else [f"irqbalance still bans CPUs: {error}"]
        if desired is None and not not_banned:
            self._notes.update(irqbalance={})  # `reset` does not stay to see irqbalance's next scan

        refused: dict[str, str] = {}
        if quiet or self._notes.content.interrupts:
            try:
                refused = self._move(quiet, desired.shared if desired else EMPTY, outcome)
            except HostError as error:
                if not containers:
                    raise
                cause = f"interrupts are not moved off its CPUs: {error}"
                return Outcome(not_quiet={container.container_id: cause for container in containers})
        if not quiet:
            outcome.failures += [
                f"the kernel refused interrupt {irq}'s earlier CPUs: {refused[irq]}" for irq in refused
            ]
            return outcome
        targets = {irq: self._target(irq) for irq in refused}
        for container in containers:
            staying = [irq for irq, cpus in targets.items() if cpus & container.cpus & quiet]
            if texts := [text for text in (staying and self._describe(staying), not_banned) if text]:
                outcome.not_quiet[container.container_id] = "; ".join(texts)
        return outcome

    def _move(self, quiet: CpuSet, shared: CpuSet, outcome: Outcome) -> dict[str, str]:
        """Set every affinity. Return the interrupts that would not move, each with the kernel's error."""
        online, mask = CpuSet.parse(read(self._online_file)), read(self._default_file)
        affinities = {_DEFAULT: parse_mask(mask)} | self._affinities()
        chosen = {irq: self._chosen(irq, cpus, quiet, online) for irq, cpus in affinities.items()}
        # For an interrupt that had only quiet CPUs. Other pinned containers would rather not have it either.
        loud = online - quiet
        spare = loud & chosen[_DEFAULT] & shared or loud & chosen[_DEFAULT] or loud

        wanted = {}
        for irq, now in affinities.items():
            cpus = chosen[irq] - quiet
            wanted[irq] = cpus if cpus & online else (spare if chosen[irq] & quiet else EMPTY) or now
        notes = {
            irq: Changed(str(chosen[irq]), tuple(map(str, dict.fromkeys((wanted[irq], now)))))
            for irq, now in affinities.items()
        }
        self._notes.update(interrupts=notes)

        # First, so that no new interrupt slips in.
        if wanted[_DEFAULT] != affinities[_DEFAULT]:
            write(self._default_file, format_mask(wanted[_DEFAULT], mask))
        due = [irq for irq, now in affinities.items() if wanted[irq] != now]
        refused = {}
        for irq in due:
            try:
                if irq != _DEFAULT:
                    write_file(f"{self._root}/{irq}/smp_affinity_list", str(wanted[irq]))
            except FileNotFoundError:
                pass  # its driver has just let go of it
            except OSError as error:
                if error.errno == errno.EROFS:
                    raise HostError(
                        f"cannot write {error.filename}: {error.strerror}; {NEEDS_ACCESS}"
                    ) from error
                refused[irq] = error.strerror or ""
        if not quiet:
            self._notes.update(interrupts={irq: notes[irq] for irq in refused})
            if restored := len(set(due) - refused.keys() - {_DEFAULT}):
                outcome.done.append(f"{counted(restored, 'interrupt')} may use the same CPUs as before")
            if _DEFAULT in due:
                outcome.done.append(f"new interrupts may use CPUs {wanted[_DEFAULT]} again")
        return refused

    def _affinities(self) -> dict[str, CpuSet]:
        found = {}
        for irq in sorted((each.name for each in self._root.iterdir() if each.name.isdecimal()), key=int):
            with suppress(OSError, ValueError):  # it has just gone
                found[irq] = CpuSet.parse(read_file(f"{self._root}/{irq}/smp_affinity_list"))
        return found

    def _chosen(self, irq: str, now: CpuSet, quiet: CpuSet, online: CpuSet) -> CpuSet:
        """Return the CPUs that an interrupt would have without us."""
        notes = self._notes.content.interrupts
        note = notes.get(irq)
        # Somebody's new value is their choice, unless it is only drift: every CPU, or none but quiet ones.
        drifted = bool(now & quiet) and (online <= now or now <= quiet)
        if note and (drifted or str(now) in note.ours):
            return CpuSet.parse(note.earlier)
        default = notes.get(_DEFAULT)
        if not note and default:
            # A new one takes what our default has on its device's node, or else on any.
            for within in filter(None, (online & self._node_cpus(irq), now | online)):
                if any(now == CpuSet.parse(ours) & within for ours in default.ours):
                    return CpuSet.parse(default.earlier) & within
        return now

    def _node_cpus(self, irq: str) -> CpuSet:
        with suppress(OSError, ValueError):
            node = int(read_file(f"{self._root}/{irq}/node"))
            return CpuSet.parse(read_file(f"{self._nodes}/node{node}/cpulist"))
        return EMPTY

    def _target(self, irq: str) -> CpuSet:
        """Return where an interrupt really arrives, which is often one CPU of those that it may use."""
        for file in ("effective_affinity_list", "smp_affinity_list"):
            with suppress(OSError, ValueError):
                return CpuSet.parse(read_file(f"{self._root}/{irq}/{file}"))
        return EMPTY

    def _describe(self, irqs: list[str]) -> str:
        names = []
        for irq in irqs[:_MAX_NAMES]:
            handlers = sorted(path.name for path in (self._root / irq).glob("*") if path.is_dir())
            names.append(f"{irq} ({handlers[0]})" if handlers else irq)
        more = f" and {len(irqs) - _MAX_NAMES} more" if len(irqs) > _MAX_NAMES else ""
        count = counted(len(irqs), "interrupt")
        return f"the kernel will not move {count} off its CPUs: {', '.join(names)}{more}"
