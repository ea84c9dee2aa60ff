"""The daemon's resident memory under churn, with NRI alone and with everything on."""

import re
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable
from http.client import HTTPConnection
from pathlib import Path

from bench.results import Row, check_health, progress
from bench.stand_ins import api_server, pod_resources
from bench.traces import Player, Trace, generate
from nri_plugin.sim.node import SimNode, sim_node
from nri_plugin.topology.shapes import MACHINES

MACHINE = "epyc-9654-2p-nps1"
EVERYTHING = """
fenceHostServices: true
nodeResourceTopology: true
platform: {pods: [{namespaceLabels: {tier: platform}}]}
"""
USED = {"Events", "NodeResourceTopology", "namespace watch", "PodResources"}


def mib(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


async def _churn(
    node: SimNode, pid: int, trace: Trace, what: str, now_and_then: Callable[[], None]
) -> list[float]:
    """Returns the anonymous memory after every hundredth pod."""
    player = Player(node.kubelet)
    await player.add_shared(50)
    samples = []
    for step in progress(trace.steps, what):
        if await player.play(step) and player.starts % 100 == 0:
            now_and_then()
            # Not VmRSS: the kernel may drop file pages meanwhile, which would hide a leak.
            samples.append(mib(pid, "RssAnon") + mib(pid, "VmSwap"))
    check_health(node)
    return samples


def _rows(what: str, pid: int, samples: list[float], limit: float, note: str = "") -> list[Row]:
    # By a fifth of the way in, the imports are done and the bounded queues are full.
    warm = max(samples[: len(samples) // 5])
    flat = 1 if len(samples) >= 100 else None  # a quick run ends before that
    over = f"from pod {len(samples) * 20:,} to pod {len(samples) * 100:,}"
    return [
        Row(f"Peak memory, {what}", mib(pid, "VmHWM"), "MiB", limit, note),
        Row(f"Growth of memory, {what}", max(samples) - warm, "MiB", flat, over),
    ]


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    trace = generate(MACHINE, MACHINES[MACHINE], seed, 500 if quick else 100_000)
    machine = trace.shape.build()
    async with sim_node(machine) as node, node.process() as daemon:
        samples = await _churn(node, daemon.pid, trace, "Memory, NRI alone", lambda: None)
        rows = _rows("NRI alone", daemon.pid, samples, 40)

    with socket.create_server(("127.0.0.1", 0)) as spare:
        listen = f"127.0.0.1:{spare.getsockname()[1]}"

    def scrape() -> None:
        client = HTTPConnection(listen, timeout=30)
        client.request("GET", "/metrics")
        client.getresponse().read()
        client.close()

    calls: Counter[str] = Counter()
    async with sim_node(machine) as node:
        node.config.write_text(EVERYTHING)
        kubeconfig = node.config.with_name("kubeconfig")
        with api_server(kubeconfig, calls), pod_resources(node.root, calls):
            env = {"KUBECONFIG": str(kubeconfig), "NODE_NAME": "bench"}
            async with node.process(*node.command(listen), env=env) as daemon:
                samples = await _churn(node, daemon.pid, trace, "Memory, everything on", scrape)
                note = "stand-ins for the API server (no TLS) and kubelet; cgroupfs, so no D-Bus"
                rows += _rows("everything on", daemon.pid, samples, 80, note)
    if unused := USED - set(calls):
        raise RuntimeError(f"not everything was on: the daemon never used {', '.join(unused)}")
    for row in rows:
        yield row
