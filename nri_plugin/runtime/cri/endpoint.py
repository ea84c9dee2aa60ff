"""Where a runtime listens, in the spellings that kubelet and crictl take."""

import re
import sys
from dataclasses import dataclass

from nri_plugin.runtime.cri.channel import Channel

_PIPE = re.compile(r"(?:npipe://(?://)?|//)\./pipe/(.+)", re.IGNORECASE)
_UNIX = re.compile(r"(?:unix:(?://)?|(?=\.{0,2}/))(.+)", re.IGNORECASE)
_TCP = re.compile(r"(?:tcp://)?((?:[\w.-]+|\[[0-9a-f:]+\]):\d{1,5})", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoint:
    """The address of a runtime's CRI."""

    address: str  # a gRPC target, or the path of a named pipe
    pipe: bool = False

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        """Raises ValueError."""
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

    def open(self) -> Channel:
        """Load only the library that this kind of endpoint needs."""
        if self.pipe:
            from nri_plugin.runtime.cri.pipe_channel import PipeChannel

            return PipeChannel(self.address)

        from nri_plugin.runtime.cri.socket_channel import SocketChannel

        return SocketChannel(self.address)
