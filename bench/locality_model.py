"""A fluid model of a node's ordinary pods, which drives the real locality policy.

Work is a fluid that the kernel balances perfectly inside the cpusets. What does not fit in a second counts as
delayed. A change of demand always comes just after a sample, which is the worst moment for the policy.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nri_plugin.locality.caches import Caches, Home
from nri_plugin.locality.policy import Needs, Policy, Usage
from nri_plugin.topology.domains import Domains

PODS = 100
DEMANDS = ("steady", "daily", "bursty", "all-at-once")
WARM_UP = 90  # seconds that are not scored

_BURST_EVERY = 300  # seconds, for one pod
_SURGE_EVERY, _SURGE_SECONDS, _SURGE = 200, 20, 2.0
_SWEEPS = 4


class ModelPod(NamedTuple):
    """A pod's usual use and its limit, in CPUs."""

    usual: float
    limit: float  # infinite if it has none


@dataclass
class Score:
    """Sums over pods and seconds. Work is in CPU seconds."""

    work: float = 0.0
    delayed: float = 0.0
    on_siblings: float = 0.0  # done beyond one thread of each core
    cache_work: float = 0.0  # times the caches that its pod could run on
    moves: int = 0
    pod_minutes: float = 0.0

    @property
    def caches(self) -> float:
        return self.cache_work / self.work


def make_pods(cpus: float, rng: random.Random) -> list[ModelPod]:
    """Return pods of lognormal sizes that use `cpus` in all. Three in five have a limit."""
    sizes = [rng.lognormvariate(0, 1.2) for _ in range(PODS)]
    usual = [size * cpus / sum(sizes) for size in sizes]
    return [
        ModelPod(use, math.ceil(use * rng.uniform(2, 6)) if rng.random() < 0.6 else math.inf) for use in usual
    ]


def demands(pods: Sequence[ModelPod], kind: str, seconds: int, rng: random.Random) -> Iterator[list[float]]:
    """Yield what each pod would use in each second. Every kind has noise of 15%."""
    phases = [rng.gauss(0, 0.5) for _ in pods]
    bursts = [(0, 1.0)] * len(pods)  # until when, and by what factor
    for now in range(seconds):
        factors = [1.0] * len(pods)
        if kind == "daily":  # a whole day in one run, so far steeper than a real one
            factors = [1 + 0.5 * math.sin(2 * math.pi * now / seconds + phase) for phase in phases]
        elif kind == "bursty":
            for index, (until, factor) in enumerate(bursts):
                if now < until:
                    factors[index] = factor
                elif rng.random() < 1 / _BURST_EVERY:
                    bursts[index] = now + 1 + rng.randint(2, 20), rng.uniform(3, 8)
        elif kind == "all-at-once" and now % _SURGE_EVERY >= _SURGE_EVERY - _SURGE_SECONDS:
            factors = [_SURGE] * len(pods)
        yield [
            min(pod.usual * factor * max(rng.gauss(1, 0.15), 0.1), pod.limit)
            for pod, factor in zip(pods, factors, strict=True)
        ]


def make_load(
    cpus: float, kind: str, seconds: int, rng: random.Random
) -> tuple[list[ModelPod], list[list[float]]]:
    """Return pods and their demand in each second, which averages `cpus` with its bursts included."""
    pods = make_pods(cpus, rng)
    demand = list(demands(pods, kind, seconds, rng))
    scale = cpus * (seconds - WARM_UP) / sum(map(sum, demand[WARM_UP:]))
    scaled = [ModelPod(pod.usual * scale, pod.limit * scale) for pod in pods]
    return scaled, [[each * scale for each in second] for second in demand]


def by_limit(pods: Sequence[ModelPod], caches: Caches) -> list[Home]:
    """Place each pod once, in the emptiest of the smallest domains that hold its limit, or in a socket."""
    every = range(len(caches.cpus))
    levels: list[list[Home]] = [[(index,) for index in every]]
    for level in caches.domains.numa, caches.domains.sockets:
        levels.append([tuple(i for i in every if caches.cpus[i] <= domain.cpus) for domain in level])
    booked, homes = [0.0] * len(every), []
    for pod in pods:
        fitting = (level for level in levels if caches.size_of(level[0]) >= pod.limit)
        level = next(fitting, levels[-1] if pod.limit == math.inf else [tuple(every)])
        homes.append(min(level, key=lambda home: sum(booked[index] for index in home)))
        caches.spread(booked, homes[-1], pod.usual)
    return homes


def balance(wanted: Mapping[Home, float], count: int) -> tuple[list[float], dict[Home, float]]:
    """Return the demand on each of `count` equal caches, and the level that each home's work has found.

    Each home in turn pours its work into its emptiest caches. If the sweeps end before that has settled, the
    load is less even than it could be, which counts against whoever chose the homes.
    """
    loads, levels, poured = [0.0] * count, {}, dict[Home, list[float]]()
    homes = sorted(wanted, key=len)
    for sweep in range(_SWEEPS):
        for home in homes:
            if sweep and len(home) == 1:
                continue
            for index, part in zip(home, poured.get(home, ()), strict=False):
                loads[index] -= part
            total, level = wanted[home], math.inf
            for filled, load in enumerate(sorted([loads[index] for index in home]), 1):
                if load >= level:
                    break
                total += load
                level = total / filled
            poured[home] = [level - loads[index] if loads[index] < level else 0.0 for index in home]
            for index, part in zip(home, poured[home], strict=True):
                loads[index] += part
    for home in homes:
        levels[home] = min([loads[index] for index in home])
    return loads, levels


def simulate(
    domains: Domains, load: float, kind: str, seed: int, seconds: int, psi: bool = True
) -> dict[str, Score]:
    """Run the same demand unplaced, placed by limit, and placed by the policy. Return their scores."""
    rng, policy = random.Random(f"{seed} {load} {kind}"), Policy(domains)
    caches, online = policy.caches, domains.machine.online
    count, size, cores = len(caches.cpus), caches.size[0], len(domains.machine.cores) // len(caches.cpus)
    pods, demand_by_second = make_load(load * len(online), kind, WARM_UP + seconds, rng)
    everywhere = tuple(range(count))
    uids = [str(index) for index in range(len(pods))]
    for uid, pod in zip(uids, pods, strict=True):
        limited = pod.limit < math.inf
        policy.start(uid, Needs(pod.usual, pod.limit if limited else pod.usual, limited, online), 0)
    scores = {"unplaced": Score(), "by limit": Score(), "by use": Score()}
    fixed = {"unplaced": [everywhere] * len(pods), "by limit": by_limit(pods, caches)}

    def run(name: str, homes: Sequence[Home], demand: Sequence[float]) -> tuple[list[float], list[float]]:
        """Score one second. Return each cache's load, and the share of each pod's work that was done."""
        wanted: defaultdict[Home, float] = defaultdict(float)
        for home, cpus in zip(homes, demand, strict=True):
            wanted[home] += cpus
        loads, levels = balance(wanted, count)
        if now >= WARM_UP:
            score = scores[name]
            score.work += sum(demand)
            score.delayed += sum([max(0.0, each - size) for each in loads])
            score.on_siblings += sum([max(0.0, min(each, size) - cores) for each in loads])
            score.cache_work += sum([len(home) * cpus for home, cpus in wanted.items()])
            score.pod_minutes += len(pods) / 60
        return [min(each, size) for each in loads], [min(1.0, size / levels[home]) for home in homes]

    for now, demand in enumerate(demand_by_second):
        for name, homes in fixed.items() if now >= WARM_UP else ():
            run(name, homes, demand)
        busy, done = run("by use", [each.home or everywhere for each in policy.tenants.values()], demand)
        usage = {
            uid: Usage(cpus * share, 1 - share if psi else None)
            for uid, cpus, share in zip(uids, demand, done, strict=True)
        }
        policy.step(now + 1, 1.0, usage, busy)
        scores["by use"].moves += len(policy.take_moves()) * (now >= WARM_UP)
    return scores
