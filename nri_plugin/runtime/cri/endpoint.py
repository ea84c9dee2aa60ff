"""Where a runtime serves CRI: an address as kubelet and crictl spell it, or one of the usual sockets."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from urllib.parse import quote

from nri_plugin.runtime.cri.channel import Channel
from nri_plugin.runtime.version import CRI_O, Version

_PIPE = re.compile(r"(?:npipe://(?://)?|//)\./pipe/(.+)", re.IGNORECASE)
_UNIX = re.compile(r"(?:unix:(?://)?|(?=\.{0,2}/))(.+)", re.IGNORECASE)
_TCP = re.compile(r"(?:tcp://)?((?:[\w.-]+|\[[0-9a-f:]+\]):\d{1,5})", re.IGNORECASE)

_CONTAINERD = "run/containerd/containerd.sock"
_K3S = "run/k3s/containerd/containerd.sock"  # RKE2's too
_K0S = "run/k0s/containerd.sock"
_MICROK8S = "var/snap/microk8s/common/run/containerd.sock"
_CRI_O = "run/crio/crio.sock"


@dataclass(frozen=True)
class Endpoint:
    """The address of a runtime's CRI."""

    address: str  # a gRPC target, or the path of a named pipe
    pipe: bool = False

    def __str__(self) -> str:
        return self.address.replace("unix:/", "unix:///", 1)

    @classmethod
    def unix(cls, path: Path) -> "Endpoint":
        return cls(f"unix:{quote(os.fsencode(path))}")

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        """Read an endpoint from the command line. Raises ValueError."""
        text = text.strip()
        if match := _PIPE.fullmatch(text.replace("\\", "/")):
            if sys.platform != "win32":
                raise ValueError(f"{text} is a named pipe, which only Windows has")
            return cls("\\\\.\\pipe\\" + match[1].replace("/", "\\"), pipe=True)
        if match := _UNIX.fullmatch(text):
            return cls(f"unix:{match[1]}")
        if match := _TCP.fullmatch(text):
            return cls(match[1])
        raise ValueError(
            f"{text!r} is not a CRI endpoint. Give one such as unix:///run/containerd/containerd.sock, "
            "npipe:////./pipe/containerd-containerd or tcp://127.0.0.1:3735"
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Channel]:
        """Open a channel. Its library is loaded only now, and in a thread, so that no reply waits for it."""
        library = "pipe_channel" if self.pipe else "socket_channel"
        module = await asyncio.to_thread(import_module, f"{__package__}.{library}")
        channel: Channel = (module.PipeChannel if self.pipe else module.SocketChannel)(self.address)
        try:
            yield channel
        finally:
            await channel.close()


@dataclass(frozen=True)
class UpdateSocket:
    """The CRI socket for NRI mode's updates: the one given, or a usual one under the host's root."""

    host_root: Path
    given: Path | None = None

    def candidates(self, runtime: Version) -> list[Path]:
        """Return paths, the likeliest first: a node may also have Docker's containerd, which has no CRI."""
        if self.given:
            return [Path(str(self.given).removeprefix("unix:"))]
        if runtime.is_a(CRI_O):
            usual = [_CRI_O]
        elif "k3s" in runtime.version:
            usual = [_K3S, _CONTAINERD]
        else:
            usual = [_CONTAINERD, _K3S, _CRI_O]
        # /var/run is mostly a link to /run, which would lead out of the host's root.
        under = ("",) if os.path.islink(self.host_root / "var/run") else ("", "var")  # noqa: PTH114
        paths = [self.host_root / parent / path for path in usual for parent in under]
        own = [] if runtime.is_a(CRI_O) else [self.host_root / _K0S, self.host_root / _MICROK8S]
        return [path for path in own if os.access(path, os.F_OK)] + paths

    def found(self, runtime: Version) -> list[Path]:
        return [path for path in self.candidates(runtime) if os.access(path, os.F_OK)]
