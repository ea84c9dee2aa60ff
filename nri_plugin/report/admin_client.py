"""Asks the running daemon, over its admin socket."""

import asyncio
import sys
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec

from nri_plugin.formats.status import Explanation, Snapshot, decode, encode
from nri_plugin.report.admin_server import CLIENT_SECONDS, ExplainRequest, StatusRequest

T = TypeVar("T")

_MAX_REPLY_BYTES = 256 << 20


class NoAnswer(Exception):
    """The daemon could not be asked. The message says what to do."""


async def ask_status(path: Path) -> Snapshot:
    return await _ask(path, StatusRequest(), Snapshot)


async def ask_explain(path: Path, namespace: str, pod: str) -> list[Explanation]:
    return await _ask(path, ExplainRequest(namespace, pod), list[Explanation])


async def _ask(path: Path, request: StatusRequest | ExplainRequest, reply: type[T]) -> T:
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            reader = asyncio.StreamReader(_MAX_REPLY_BYTES)
            with closing(await _connect(path, asyncio.StreamReaderProtocol(reader))) as transport:
                transport.write(encode(request) + b"\n")
                return decode(await reader.readline(), reply)
    except PermissionError:
        who = "an administrator" if sys.platform == "win32" else "root"
        raise NoAnswer(f"only {who} may read {path}") from None
    except TimeoutError:
        raise NoAnswer(f"the daemon did not answer on {path} within {CLIENT_SECONDS:g} s") from None
    except OSError as error:
        raise NoAnswer(
            f"no daemon is listening on {path} ({error.strerror or error}): "
            "start `nri-topology run`, or name its socket with --admin-socket"
        ) from None
    except (ValueError, msgspec.DecodeError):
        raise NoAnswer(f"{path} is not the admin socket of this version of nri-topology") from None


async def _connect(path: Path, protocol: asyncio.StreamReaderProtocol) -> asyncio.Transport:
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":
        assert isinstance(loop, asyncio.ProactorEventLoop)
        transport, _ = await loop.create_pipe_connection(lambda: protocol, str(path))
    else:
        transport, _ = await loop.create_unix_connection(lambda: protocol, str(path))
    return transport
