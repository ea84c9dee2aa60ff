"""Keeps CPUs out of deep sleep, by allowing them no time to wake."""

from collections.abc import Sequence
from pathlib import Path

from nri_plugin.host.controllers.quiet.base import Outcome, QuietNotes, read, write
from nri_plugin.host.errors import HostError
from nri_plugin.model.outputs import DesiredHost, QuietCpus
from nri_plugin.topology.cpuset import CpuSet, listed

_NO_LATENCY = "n/a"  # the kernel's spelling; 0 means any latency


class SleepStates:
    """Sets each CPU's `pm_qos_resume_latency_us`."""

    def __init__(self, host_root: Path, notes: QuietNotes) -> None:
        self._cpu_dir = host_root / "sys/devices/system/cpu"
        self._notes = notes

    def apply(self, containers: Sequence[QuietCpus], desired: DesiredHost | None) -> Outcome:
        outcome = Outcome()
        for container in containers:
            try:
                self._keep_awake(container.cpus)
            except HostError as error:
                outcome.not_quiet[container.container_id] = f"its CPUs may still sleep deeply: {error}"

        awake = CpuSet.union(container.cpus for container in containers)
        noted, freed = dict(self._notes.content.latencies), []
        for cpu in [cpu for cpu in noted if cpu not in awake]:
            try:
                if read(self._file(cpu)) == _NO_LATENCY:  # or else someone has chosen since
                    write(self._file(cpu), noted[cpu])
                    freed.append(cpu)
                del noted[cpu]
            except HostError as error:
                outcome.failures = outcome.failures or [str(error)]
        self._notes.update(latencies=noted)
        if freed:
            outcome.done.append(f"{listed('CPU', CpuSet.of(freed))} may sleep as before")
        return outcome

    def _keep_awake(self, cpus: CpuSet) -> None:
        due = {cpu: value for cpu in cpus if (value := read(self._file(cpu))) != _NO_LATENCY}
        self._notes.update(latencies=due | self._notes.content.latencies)
        for cpu in due:
            write(self._file(cpu), _NO_LATENCY)

    def _file(self, cpu: int) -> Path:
        return self._cpu_dir / f"cpu{cpu}/power/pm_qos_resume_latency_us"
