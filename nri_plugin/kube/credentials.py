"""A kubeconfig user's current credentials: from its own fields, from files, or from its exec plugin."""

import asyncio
import os
import sys
from base64 import b64decode, b64encode
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from nri_plugin.formats.kinds import Object
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.kubeconfig import Cluster, ExecPlugin, KubeContext

_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


class Credentials(NamedTuple):
    """What proves to the server who we are. Either part may be empty."""

    authorization: str = ""  # the header
    key_pair: bytes = b""  # a client certificate and its key, as PEM


class _Issued(msgspec.Struct, rename="camel"):
    """The `status` that an exec plugin prints."""

    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _Issued


class CredentialSource:
    """Reads files at each request, so that rotation is seen. Keeps a plugin's answer until it expires."""

    def __init__(self, context: KubeContext) -> None:
        self._cluster, self._user = context.cluster, context.user
        self._token = context.user.token
        self._issued: Credentials | None = None
        self._expiry: datetime | None = None
        self._plugin_turn = asyncio.Lock()

    async def current(self, rejected: Credentials | None = None) -> Credentials:
        """`rejected` are credentials that the server has just turned down."""
        written = self._written()
        if any(written) or not self._user.exec:
            return written
        async with self._plugin_turn:
            expired = self._expiry is not None and self._expiry < datetime.now(UTC)
            if self._issued is None or self._issued is rejected or expired:
                status = await _run_plugin(self._user.exec, self._cluster)
                pair = filter(None, (status.client_certificate_data, status.client_key_data))
                bearer = f"Bearer {status.token.strip()}" if status.token else ""
                self._issued = Credentials(bearer, "\n".join(pair).encode())
                self._expiry = status.expiration_timestamp
            return self._issued

    def _written(self) -> Credentials:
        user = self._user
        if user.token_file:
            try:
                self._token = Path(user.token_file).read_text().strip() or self._token
            except OSError:
                if not self._token:
                    raise
        certificate = read_pem(user.client_certificate_data, user.client_certificate)
        pair = certificate and certificate + b"\n" + read_pem(user.client_key_data, user.client_key)
        if self._token:
            return Credentials(f"Bearer {self._token.strip()}", pair)
        basic = b64encode(f"{user.username}:{user.password}".encode()).decode()
        return Credentials(f"Basic {basic}" if user.username else "", pair)


def read_pem(data: str, file: str) -> bytes:
    """Read whichever is given of a kubeconfig's `NAME-data` and `NAME`."""
    return b64decode(data) if data or not file else Path(file).read_bytes()


async def _run_plugin(plugin: ExecPlugin, cluster: Cluster) -> _Issued:
    name = f"the kubeconfig's exec plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
    if plugin.interactive_mode == "Always" and not interactive:
        raise ApiFailure(f"{name} is interactive, and standard input is not a terminal")
    spec = {
        "interactive": interactive,
        **({"cluster": _info(cluster)} if plugin.provide_cluster_info else {}),
    }
    request = {"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}
    variables = {each["name"]: each.get("value", "") for each in plugin.env}
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode()},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
    except OSError as error:
        raise ApiFailure(f"{name} cannot be run: {error.strerror}. {plugin.install_hint}".strip()) from None
    try:
        output, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        raise ApiFailure(f"{name} exited with status {process.returncode}")
    try:
        answer = msgspec.json.decode(output, type=_ExecCredential)
    except msgspec.DecodeError as error:
        raise ApiFailure(f"{name} printed no ExecCredential: {error}") from None
    if answer.api_version != plugin.api_version:
        raise ApiFailure(f"{name} answered in {answer.api_version}, not {plugin.api_version}")
    if not (answer.status.token or (answer.status.client_certificate_data and answer.status.client_key_data)):
        raise ApiFailure(f"{name} gave neither a token nor a certificate and its key")
    return answer.status


def _info(cluster: Cluster) -> Object:
    """Describe the cluster for a plugin that has provideClusterInfo."""
    info: Object = msgspec.to_builtins(cluster)
    info.pop("certificate-authority", None)
    if authority := read_pem(cluster.certificate_authority_data, cluster.certificate_authority):
        info["certificate-authority-data"] = authority
    extensions = {each.get("name"): each.get("extension") for each in info.pop("extensions", ())}
    return info | {"config": extensions.get(_EXEC_EXTENSION)}
