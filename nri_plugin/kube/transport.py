"""Connections to the API server: TLS, the proxy, and each request's identity."""

import asyncio
import os
import ssl
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import quote

import httpx2

from nri_plugin.kube.credentials import Credentials, CredentialSource, read_pem
from nri_plugin.kube.kubeconfig import KubeContext, User
from nri_plugin.kube.proxy import is_loopback

# A TLS handshake costs more than the Event that it is for. Load balancers often drop a connection after 60 s.
_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=50)


class Route(NamedTuple):
    """What another HTTP client needs to call the API server as we do."""

    tls: ssl.SSLContext
    server_name: str | None  # to check the certificate against, if not the address's host
    headers: dict[str, str]


class KubeTransport(httpx2.AsyncBaseTransport):
    """Sends each request with the current credentials, and reconnects when a certificate changes."""

    def __init__(self, context: KubeContext) -> None:
        self._context, self._source = context, CredentialSource(context)
        self._pool: httpx2.AsyncHTTPTransport | None = None
        self._tls: ssl.SSLContext | None = None
        self._certificates = b"", b""  # the pool's authority and key pair
        self._pool_turn = asyncio.Lock()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        request.headers.update(_impersonation(self._context.user))
        if name := self._context.cluster.tls_server_name:
            request.extensions["sni_hostname"] = name
        if request.url.scheme != "https" and not is_loopback(request.url.host):
            return await self._send(request, Credentials())  # no secret crosses a network in the clear
        credentials = await self._source.current()
        response = await self._send(request, credentials)
        if response.status_code != 401:
            return response
        await response.aread()
        renewed = await self._source.current(rejected=credentials)
        return response if renewed == credentials else await self._send(request, renewed)

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.aclose()

    async def direct_route(self) -> Route | None:
        """Return None if a proxy is in the way, or if credentials would cross a network in the clear."""
        cluster = self._context.cluster
        if self._proxy or not cluster.server.startswith("https:"):
            return None
        credentials = await self._source.current()
        await self._pool_for(credentials)
        assert self._tls
        headers = _impersonation(self._context.user)
        headers += [(b"Authorization", credentials.authorization.encode())] * bool(credentials.authorization)
        if len(dict(headers)) < len(headers):  # several groups are impersonated
            return None
        return Route(self._tls, cluster.tls_server_name or None, {k.decode(): v.decode() for k, v in headers})

    @property
    def _proxy(self) -> str | None:
        return self._context.cluster.proxy_url or self._context.environment_proxy or None

    async def _send(self, request: httpx2.Request, credentials: Credentials) -> httpx2.Response:
        if credentials.authorization:
            request.headers["Authorization"] = credentials.authorization
        return await (await self._pool_for(credentials)).handle_async_request(request)

    async def _pool_for(self, credentials: Credentials) -> httpx2.AsyncHTTPTransport:
        cluster = self._context.cluster
        authority = read_pem(cluster.certificate_authority_data, cluster.certificate_authority)
        async with self._pool_turn:
            if not self._pool or self._certificates != (authority, credentials.key_pair):
                self._tls, fresh = await asyncio.to_thread(self._new_pool, authority, credentials.key_pair)
                await self.aclose()
                self._pool, self._certificates = fresh, (authority, credentials.key_pair)
        return self._pool

    def _new_pool(
        self, authority: bytes, key_pair: bytes
    ) -> tuple[ssl.SSLContext, httpx2.AsyncHTTPTransport]:
        cluster, tls = self._context.cluster, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # kubectl trusts an intermediate authority too
        if cluster.insecure_skip_tls_verify:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        elif cluster.certificate_authority or authority:
            tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        elif cluster.server.startswith("https"):
            tls.load_default_certs()
        if key_pair:
            _load_key_pair(tls, key_pair)
        return tls, httpx2.AsyncHTTPTransport(verify=tls, trust_env=False, proxy=self._proxy, limits=_LIMITS)


def _load_key_pair(tls: ssl.SSLContext, pem: bytes) -> None:
    """The ssl module takes only a path. On Linux the key stays in memory, so no folder need be writable."""
    if sys.platform == "linux":
        with os.fdopen(os.memfd_create("key-pair"), "wb", buffering=0) as file:
            file.write(pem)
            tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    else:
        with TemporaryDirectory() as folder:
            (path := Path(folder, "key-pair")).write_bytes(pem)
            tls.load_cert_chain(path, password="")


def _impersonation(user: User) -> list[tuple[bytes, bytes]]:
    headers = [("User", user.as_user), ("Uid", user.as_uid), *(("Group", each) for each in user.as_groups)]
    for key, values in user.as_user_extra.items():
        headers += ((f"Extra-{quote(key, safe='')}", value) for value in values)
    return [(f"Impersonate-{name}".encode(), value.encode()) for name, value in headers if value]
