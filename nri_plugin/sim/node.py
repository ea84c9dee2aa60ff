"""A whole simulated node in a scratch directory, on which the daemon can run as a process of its own."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nri_plugin.sim.hostroot import write_host_root
from nri_plugin.sim.kubelet import Kubelet
from nri_plugin.sim.link import CONTAINERD_2_1, Release
from nri_plugin.sim.runtime import Runtime
from nri_plugin.topology.machine import Machine

# With these, a simulated daemon would find the user's real cluster, config or runtime.
REAL_WORLD = ("KUBECONFIG", "KUBERNETES_SERVICE_", "NRI_PLUGIN_", "NRI_TOPOLOGY_")


class SimNode:
    """A host root, a runtime and a kubelet, ready for a daemon."""

    def __init__(self, directory: Path, machine: Machine, release: Release, timeout: float) -> None:
        self.root = directory / "root"
        self.config = directory / "config.yaml"
        self.admin_socket = directory / "admin.sock"
        self.log = directory / "daemon.log"
        self.runtime = Runtime(directory / "nri.sock", release, timeout)
        self.kubelet = Kubelet(self.runtime, machine, self.root)
        write_host_root(self.root, machine)
        self.config.touch()

    def command(self, listen: str = "off") -> list[str]:
        """The command line that runs the daemon on this node."""
        options = {
            "config": self.config,
            "socket": self.runtime.socket,
            "host-root": self.root,
            "admin-socket": self.admin_socket,
            "listen": listen,
        }
        return [sys.executable, "-m", "nri_plugin", "run", *(f"--{k}={v}" for k, v in options.items())]

    @asynccontextmanager
    async def process(
        self, *command: str, env: Mapping[str, str] | None = None, pass_fds: tuple[int, ...] = ()
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """Run a plugin, by default the daemon, from when it has been synchronized until the block ends."""
        times = self.runtime.synchronizations + 1
        harmless = {name: value for name, value in os.environ.items() if not name.startswith(REAL_WORLD)}
        with self.log.open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(command or self.command()),
                env={**harmless, **(env or {})},
                pass_fds=pass_fds,
                stdout=log,
                stderr=log,
            )
        try:
            try:
                await self.runtime.synchronized(times)
            except TimeoutError:
                raise TimeoutError(f"the plugin did not connect:\n{self.log.read_text()[-4000:]}") from None
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()


@asynccontextmanager
async def sim_node(
    machine: Machine, release: Release = CONTAINERD_2_1, timeout: float = 30, *, listen: bool = True
) -> AsyncIterator[SimNode]:
    """Make a simulated node. The long timeout keeps a busy machine from passing for a slow plugin."""
    with TemporaryDirectory(prefix="nri-") as directory:
        node = SimNode(Path(directory), machine, release, timeout)
        try:
            if listen:
                await node.runtime.listen()
            yield node
        finally:
            await node.runtime.close()
