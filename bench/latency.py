"""CreateContainer's round trip on 384 CPUs. The plugins take turns, so that noise falls on all alike."""

import json
import random
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from statistics import median, quantiles

from bench import idle_plugin
from bench.results import Row, check_health, progress
from bench.traces import Player, recorded
from nri_plugin.sim.node import SimNode, sim_node

TURN = 10  # steps
# Settings that never refuse a pod of the trace, taken in turn.
WANTS = [{"smt": "whole-cores"}, {"align": "socket"}, {"cpus": "exclusive", "memory": "local"}]


def _wants(start: int) -> dict[str, str]:
    return WANTS[start % len(WANTS)]


def _hundred_profiles() -> str:
    """Return a config with every kind of condition. Four profiles match each pod, and move none."""
    profiles: list[dict[str, object]] = []
    for number in range(24):
        given = {"defaults": {"align": "l3"}}
        test = {"key": f"role-{number}", "operator": "In", "values": ["primary", "replica"]}
        profiles += [
            {"namespaces": [f"team-{number}-*"], "forced": {"smt": "whole-cores"}},
            {"matchLabels": {"app": f"db-{number}"}} | given,
            {"namespaces": ["*"], "matchLabels": {f"tier-{number}": "gold"}} | given,
            {"matchExpressions": [test]} | given,
        ]
    profiles += [{"forbidden": ["anti-affinity"]}, {"namespaces": ["*"], "forbidden": ["spread"]}]
    profiles += [{"defaults": {"memory": "local"}}, {"namespaces": ["*"], "forced": {"smt": "auto"}}]
    return f"profiles: {json.dumps([{'name': f'p{n}'} | each for n, each in enumerate(profiles)])}"


def _timed(node: SimNode) -> list[float]:
    """A list that fills with the microseconds of each CreateContainer."""
    times: list[float] = []
    node.runtime.timed = lambda method, seconds: (
        times.append(seconds * 1e6) if method == "CreateContainer" else None
    )
    return times


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    trace = recorded()["epyc-9654-2p-nps1"].first(300 if quick else 1000)
    machine = trace.shape.build()
    nodes, players = [], []
    async with AsyncExitStack() as stack:
        for kind in "idle", "plain", "annotated", "crowded", "profiled":
            node = await stack.enter_async_context(sim_node(machine))
            profiles = _hundred_profiles() if kind == "profiled" else ""
            node.config.write_text(f"reservedCPUs: '{trace.reserved}'\n{profiles}")
            command = (
                [sys.executable, idle_plugin.__file__, str(node.runtime.socket)] if kind == "idle" else []
            )
            await stack.enter_async_context(node.process(*command))
            nodes.append(node)
            players.append(Player(node.kubelet, _wants) if kind == "annotated" else Player(node.kubelet))
            await players[-1].add_shared(500 if kind == "crowded" else 50)
        idle, ours, annotated, crowded, profiled = map(_timed, nodes)
        chance = random.Random(seed)
        for at in progress(range(0, len(trace.steps), TURN), "CreateContainer"):
            for player in chance.sample(players, len(players)):
                for step in trace.steps[at : at + TURN]:
                    await player.play(step)
        for node in nodes:
            check_health(node)

    typical, p99 = median(ours), quantiles(ours, n=100)[-1]
    note = f"{typical:.0f} against {median(idle):.0f} us"
    yield Row("CreateContainer: median, against a do-nothing plugin", typical / median(idle), "x", 6, note)
    note = f"{median(annotated):.0f} us"
    yield Row("CreateContainer: the same, with annotations", median(annotated) / median(idle), "x", 6, note)
    note = f"{p99:.0f} us; the do-nothing plugin's is {quantiles(idle, n=100)[-1] / median(idle):.1f} x"
    yield Row("CreateContainer: p99, against the median", p99 / typical, "x", 5, note)
    note = f"{median(crowded):.0f} us"
    yield Row("CreateContainer: 500 shared containers, against 50", median(crowded) / typical, "x", 1.5, note)
    note = f"{median(profiled):.0f} us"
    yield Row("CreateContainer: 100 profiles, against none", median(profiled) / typical, "x", 1.1, note)
