"""Checks that the container runtime can be reached, and is new enough."""

import asyncio
import os
from pathlib import Path

from google.protobuf.message import DecodeError

from nri_plugin.cli.doctor.finding import Finding, Status
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import Client
from nri_plugin.runtime.cri.endpoint import Endpoint, UpdateSocket
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri import connection as nri
from nri_plugin.runtime.nri.frames import ProtocolError
from nri_plugin.runtime.version import CONTAINERD, CRI_O, Version

ANSWER_SECONDS = 5.0

_ENABLE_NRI = (
    'For containerd, set `disable = false` under [plugins."io.containerd.nri.v1.nri"] in its config.toml; '
    "for CRI-O, `enable_nri = true` under [crio.nri]. Restart the runtime. If the socket is elsewhere, "
    "give --socket."
)


async def check_nri(socket: Path, updates: UpdateSocket) -> list[Finding]:
    connection = nri.Connection(serves=nri.PLUGIN, calls=nri.RUNTIME)
    try:
        await asyncio.get_running_loop().create_unix_connection(lambda: connection, str(socket))
    except PermissionError:
        return [Finding("nri", Status.UNCHECKED, f"only root may connect to {socket}", "Run doctor as root.")]
    except OSError as error:
        text = f"NRI is off or unreachable at {socket}: {error.strerror or error}"
        return [Finding("nri", Status.FAULT, text, _ENABLE_NRI)]
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            request = await _introduce(connection)
    except TimeoutError:
        text = f"{socket} is open, but the runtime did not introduce itself within {ANSWER_SECONDS:g} s"
        fix = "It takes one plugin at a time: try again, and look in its log for one that is stuck."
        return [Finding("nri", Status.UNCHECKED, text, fix)]
    except (OSError, ProtocolError, DecodeError, nri.CallFailed) as error:
        text = f"{socket} did not take a plugin's registration: {error}"
        return [
            Finding(
                "nri", Status.FAULT, text, "Check that this is the NRI socket, and read the runtime's log."
            )
        ]
    finally:
        connection.close()
    runtime = Version(request.runtime_name, request.runtime_version)
    answers = Finding("nri", Status.OK, f"NRI answers at {socket}")
    return [answers, _check_version(runtime), await _check_updates(updates, runtime)]


async def _introduce(connection: nri.Connection) -> api.ConfigureRequest:
    """Register under a name of our own and decline to be configured.

    The runtime then drops us before Synchronize, which would make every container wait.
    """
    request = api.RegisterPluginRequest(plugin_name="nri-topology-doctor", plugin_idx="99")
    await connection.call("RegisterPlugin", request.SerializeToString())
    call = await connection.next_call()
    connection.fail(call, nri.StatusCode.UNKNOWN, "nri-topology doctor only asked for the runtime's version")
    return api.ConfigureRequest.FromString(call.payload)


def _check_version(runtime: Version) -> Finding:
    if not (runtime.number and (runtime.is_a(CONTAINERD) or runtime.is_a(CRI_O))):
        text = f"the runtime calls itself {runtime.name!r}, version {runtime.version!r}"
        return Finding("runtime", Status.UNCHECKED, text, "Use containerd from 1.7.26, or CRI-O from 1.26.")
    if not runtime.speaks_nri:
        fix = f"Upgrade to {'1.26' if runtime.is_a(CRI_O) else '1.7.26'} or later, or use `run --cri`."
        return Finding("runtime", Status.FAULT, f"{runtime} is too old", fix)
    fix = "Upgrade containerd to 1.7.26, 2.0.3 or later."
    if runtime.can_deadlock:
        return Finding("runtime", Status.FAULT, f"{runtime} can deadlock when a plugin registers", fix)
    if runtime.is_a(CONTAINERD) and not runtime.lists_creations:
        text = (
            f"{runtime} does not tell a plugin that is registering of containers that are being created, "
            "so those are placed only just after they start"
        )
        return Finding("runtime", Status.WARNING, text, fix)
    return Finding("runtime", Status.OK, str(runtime))


async def _check_updates(sockets: UpdateSocket, runtime: Version) -> Finding:
    trouble = f"there is no CRI socket at {sockets.candidates(runtime)[0]}"
    for path in sockets.found(runtime):
        if not os.access(path, os.W_OK):
            return Finding(
                "updates", Status.UNCHECKED, f"only root may connect to {path}", "Run doctor as root."
            )
        [finding] = await check_cri(f"unix://{path.absolute()}")
        if finding.status is Status.OK:
            return Finding("updates", Status.OK, f"changes to running containers go through {path}")
        trouble = finding.text
    text = (
        f"{trouble}, so changes to running containers need a reconnection, and one that meets a container's "
        "stop holds up every start on the node until that stop ends"
    )
    fix = "Mount the runtime's CRI socket under --host-root, or give --update-socket."
    return Finding("updates", Status.WARNING, text, fix)


async def check_cri(endpoint: str) -> list[Finding]:
    try:
        async with Endpoint.parse(endpoint).open() as channel:
            client = await Client.connect(channel)
    except (CriError, ValueError) as error:
        fix = "Give --cri kubelet's containerRuntimeEndpoint, and run as root or an administrator."
        return [Finding("cri", Status.FAULT, f"CRI is unreachable at {endpoint}: {error}", fix)]
    return [Finding("cri", Status.OK, f"{client.runtime} answers at {endpoint}")]
