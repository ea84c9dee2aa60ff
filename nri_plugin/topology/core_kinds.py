"""Tells the kinds of core on a hybrid processor, from sysfs.

Ordinary servers also have favoured cores that run a little faster, and cores with a thread offline.
Neither makes a kind.
"""

from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.sysfs_files import read_cpus, read_number, read_text

# A slower kind starts where a core has less than this share of the next faster core's figure.
_CAPACITY_STEP = 0.8
_FREQUENCY_STEP = 0.9


def read_kinds(devices: Path, cores: tuple[CpuSet, ...], sockets: int) -> tuple[CpuSet, ...]:
    """Return the CPUs of each kind, fastest first, or nothing if all cores are alike."""
    folder = devices / "system/cpu"
    kinds = _by_performance_counters(devices, CpuSet.union(cores))
    if len(kinds) < 2:
        kinds = [CpuSet.union(tier) for tier in _tiers(folder, cores, "cpu_capacity", _CAPACITY_STEP)]
    if len(kinds) < 2 and sockets == 1:  # no hybrid x86 processor takes a second socket
        kinds = _by_frequency_and_build(folder, cores)
    return tuple(kinds) if len(kinds) > 1 else ()


def _by_performance_counters(devices: Path, online: CpuSet) -> list[CpuSet]:
    """Return Intel's kinds of cores, which each have their own counters in the kernel's list."""
    kinds = [(read_cpus(devices / f"cpu_{name}", "cpus") or EMPTY) & online for name in ("core", "atom")]
    if not all(kinds) or kinds[0] & kinds[1]:
        return []
    low_power = online - kinds[0] - kinds[1]
    return [*kinds, low_power] if low_power else kinds


def _by_frequency_and_build(folder: Path, cores: tuple[CpuSet, ...]) -> list[CpuSet]:
    """Return kinds of cores that differ in both frequency and build, as frequency alone proves nothing."""

    def build(core: CpuSet) -> tuple[int, str | None, bool]:
        l2 = folder / f"cpu{core.first}/cache/index2"
        sharing = read_cpus(l2, "shared_cpu_list", "shared_cpu_map") or core
        return len(core), read_text(l2 / "size"), sharing <= core

    tiers = _tiers(folder, cores, "cpufreq/cpuinfo_max_freq", _FREQUENCY_STEP)
    if len(tiers) < 2:
        return []
    kinds = [CpuSet.union(tiers[0])]
    for faster, slower in pairwise(tiers):
        if set(map(build, faster)).isdisjoint(map(build, slower)):
            kinds.append(EMPTY)
        kinds[-1] |= CpuSet.union(slower)
    return kinds


def _tiers(folder: Path, cores: tuple[CpuSet, ...], file: str, step: float) -> list[list[CpuSet]]:
    """Return the cores by the figure in `file`, highest first, split wherever it drops by a whole step."""
    by_figure = defaultdict(list)
    for core in cores:
        figure = read_number(folder / f"cpu{core.first}/{file}")
        if not figure:
            return []
        by_figure[figure].append(core)
    figures = sorted(by_figure, reverse=True)
    tiers = [by_figure[figures[0]]]
    for higher, lower in pairwise(figures):
        if lower < higher * step:
            tiers.append([])
        tiers[-1] += by_figure[lower]
    return tiers
