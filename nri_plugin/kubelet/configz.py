"""Fetches the config of the running kubelet from its /configz page, as the pod's service account.

The token is good at the API server too, and any pod on the node's network can take kubelet's port while
kubelet restarts. So the token is sent only to a listener that has a certificate from the cluster's CA, or
that the kernel shows to be one of the node's own services. A self-signed certificate proves nothing.
"""

import os
import ssl
from contextlib import closing
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from nri_plugin.kubelet.peer import is_host_service

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 4.0
_MAX_BYTES = 2 << 20


def has_account() -> bool:
    """Return whether this is a pod that knows its node and has a token."""
    named = os.environ.get("NODE_NAME") and os.environ.get("KUBERNETES_SERVICE_HOST")
    return bool(named) and not os.environ.get("KUBECONFIG") and os.access(ACCOUNT / "token", os.R_OK)


def fetch_config(host_root: Path) -> dict[str, Any]:
    """Blocks. Raises PermissionError if the page is off or not ours to read, or else another OSError."""
    try:
        with closing(_connect_to_kubelet(host_root, *_kubelet_address())) as connection:
            return dict(_get(connection, "/configz")["kubeletconfig"])
    except (HTTPException, ValueError, LookupError, TypeError) as error:
        raise ConnectionError(f"the answer makes no sense: {error!r}") from None


def _kubelet_address() -> tuple[str, int]:
    """Return the address and port that kubelet has put in its Node."""
    server = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))
    with closing(_connect(*server, verify=True)) as connection:
        status = _get(connection, f"/api/v1/nodes/{quote(os.environ['NODE_NAME'])}")["status"]
    addresses = {each["type"]: each["address"] for each in reversed(status["addresses"])}
    address = addresses.get("InternalIP") or addresses["ExternalIP"]
    return address, status["daemonEndpoints"]["kubeletEndpoint"]["Port"]


def _connect_to_kubelet(host_root: Path, address: str, port: int) -> HTTPSConnection:
    try:
        return _connect(address, port, verify=True)
    except ssl.SSLCertVerificationError:
        connection = _connect(address, port, verify=False)
    if is_host_service(connection.sock, host_root):
        return connection
    connection.close()
    raise PermissionError(f"nothing proves that the listener on {address} port {port} is kubelet")


def _connect(address: str, port: int, verify: bool) -> HTTPSConnection:
    # Not the default context, which rejects cluster CAs that kubectl accepts.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        context.load_verify_locations(ACCOUNT / "ca.crt")
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    connection = HTTPSConnection(address, port, timeout=_TIMEOUT_SECONDS, context=context)
    connection.auto_open = False  # a second connection could reach a listener that nobody checked
    connection.connect()
    return connection


def _get(connection: HTTPSConnection, path: str) -> Any:
    token = (ACCOUNT / "token").read_text().strip()
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
    with connection.getresponse() as response:
        if response.status != 200:
            kind = PermissionError if response.status in (401, 403, 404, 405) else ConnectionError
            raise kind(f"GET {path} gave HTTP {response.status}")
        return msgspec.json.decode(response.read(_MAX_BYTES))
