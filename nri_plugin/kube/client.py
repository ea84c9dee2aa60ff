"""The client of the Kubernetes API. Load it with `access.open_api`: it is heavy."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import msgspec
from lightkube import KubeConfig, SingleConfig
from lightkube.config.client_adapter import user_auth, verify_cluster
from lightkube.config.models import User

from nri_plugin.formats.kinds import EVENTS, NAMESPACES, REVIEWS, TOPOLOGIES, Object, Resource
from nri_plugin.kube.access import UNREADABLE, ApiFailure

# httpx would import this at its first request, on the loop that answers the runtime.
import anyio._backends._asyncio  # noqa: F401  # isort: skip

_PAGE = 200
_TIMEOUT_SECONDS = 10.0
# A TLS handshake costs more than the Event that it is for. Load balancers often drop a connection after 60 s.
_IDLE_CONNECTION_SECONDS = 50.0
_MANAGER = "nri-topology"
WATCH_GAP_SECONDS = 1.0

Labels = dict[str, str]

_decode = msgspec.json.Decoder(Object).decode


class Api:
    """Calls to one API server, with objects as plain dictionaries. Each raises ApiFailure, and nothing else.

    `fields` and `labels` are selectors, as kubectl takes them. With no namespace, a list covers them all.
    """

    def __init__(self, config: SingleConfig | None = None, proxy: str | None = None) -> None:
        with _failures():
            config = config or _find_config()
            self.server = config.cluster.server
            self._client = httpx2.AsyncClient(
                base_url=self.server,
                auth=user_auth(config.user),
                headers={"User-Agent": _MANAGER},
                timeout=_TIMEOUT_SECONDS,
                trust_env=False,
                transport=_transport(config, proxy) if proxy else _transport(config),
            )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def get(self, resource: Resource, name: str, namespace: str = "") -> Object:
        with _failures():
            return _decode(await self._call("GET", resource.path(namespace, name)))

    async def pages(
        self, resource: Resource, namespace: str = "", fields: str = "", labels: str = "", stale: bool = False
    ) -> AsyncIterator[tuple[list[Object], str]]:
        """Each page's objects, with the version to watch from. `stale` lets the server use its own cache."""
        query = {"fieldSelector": fields, "labelSelector": labels, "limit": str(_PAGE)}
        start = {"resourceVersion": "0"} if stale else {}
        with _failures():
            while True:
                page = _decode(await self._call("GET", resource.path(namespace), query | start))
                metadata = page.get("metadata") or {}
                yield msgspec.convert(page["items"] or [], list[Object]), metadata.get("resourceVersion", "")
                if not metadata.get("continue"):
                    return
                start = {"continue": metadata["continue"]}

    async def list_all(
        self, resource: Resource, namespace: str = "", fields: str = "", labels: str = ""
    ) -> list[Object]:
        return [each async for page, _ in self.pages(resource, namespace, fields, labels) for each in page]

    async def watch(
        self,
        resource: Resource,
        version: str,
        fields: str = "",
        labels: str = "",
        on_open: Callable[[], None] = lambda: None,
        patience: float | None = None,
    ) -> AsyncGenerator[tuple[str, Object], None]:
        """ADDED, MODIFIED or DELETED, and the object.

        It carries on over a new connection when the server ends one, or is silent for `patience` seconds.
        """
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "fieldSelector": fields,
            "labelSelector": labels,
        }
        with _failures():
            while True:
                request = self._client.build_request(
                    "GET",
                    resource.path(),
                    params=_given(query | {"resourceVersion": version}),
                    timeout=httpx2.Timeout(_TIMEOUT_SECONDS, read=patience),
                )
                async with aclosing(await self._client.send(request, stream=True)) as response:
                    await _check(response)
                    on_open()
                    async for line in _lines(response):
                        event = _decode(line)
                        change, found = event["type"], event["object"]
                        if change == "ERROR":
                            raise ApiFailure(str(found.get("message")), int(found.get("code") or 0))
                        version = found["metadata"].get("resourceVersion", version)
                        if change != "BOOKMARK":
                            yield change, found

    async def create(self, resource: Resource, body: Object) -> Object:
        """For a subresource, such as a pod's binding, the body is named after its parent."""
        metadata = body.get("metadata", {})
        with _failures():
            path = resource.path(
                metadata.get("namespace", ""), metadata["name"] if resource.subresource else ""
            )
            return _stored(await self._call("POST", path, {"fieldManager": _MANAGER}, resource.typed(body)))

    async def apply(self, resource: Resource, body: Object, dry_run: bool = False) -> Object:
        """Server-side apply, which takes over any field that another manager has."""
        query = {"fieldManager": _MANAGER, "force": "true", "dryRun": "All" if dry_run else ""}
        with _failures():
            path = resource.path(body["metadata"].get("namespace", ""), body["metadata"]["name"])
            return _stored(await self._call("PATCH", path, query, resource.typed(body), "apply-patch+yaml"))

    async def patch(self, resource: Resource, name: str, body: Object, namespace: str = "") -> Object:
        """A JSON merge patch."""
        with _failures():
            path, query = resource.path(namespace, name), {"fieldManager": _MANAGER}
            return _stored(await self._call("PATCH", path, query, body, "merge-patch+json"))

    async def delete(
        self, resource: Resource, name: str, namespace: str = "", options: Object | None = None
    ) -> None:
        with _failures():
            await self._call("DELETE", resource.path(namespace, name), body=options)

    async def allows(self, verb: str, group: str, resource: str) -> bool:
        asked = {"verb": verb, "group": group, "resource": resource}
        with _failures():
            review = await self.create(REVIEWS, {"spec": {"resourceAttributes": asked}})
            return bool(review["status"]["allowed"])

    async def create_event(self, body: dict[str, Any]) -> None:
        await self.create(EVENTS, body)

    async def list_events(self, namespace: str, uid: str, controller: str) -> list[dict[str, Any]]:
        return await self.list_all(EVENTS, namespace, f"regarding.uid={uid},reportingController={controller}")

    async def list_namespaces(self) -> tuple[dict[str, Labels], str]:
        """Each namespace's labels, and the version to watch from."""
        with _failures():
            pages = [page async for page in self.pages(NAMESPACES)]
            return dict(_name_and_labels(each) for page, _ in pages for each in page), pages[-1][1]

    async def watch_namespaces(self, version: str) -> AsyncIterator[tuple[str, Labels | None]]:
        """The labels are None for a namespace that has gone."""
        with _failures():
            async for change, namespace in self.watch(NAMESPACES, version):
                name, labels = _name_and_labels(namespace)
                yield name, None if change == "DELETED" else labels

    async def apply_topology(self, body: dict[str, Any], dry_run: bool = False) -> None:
        await self.apply(TOPOLOGIES, body, dry_run)

    async def delete_topology(self, name: str) -> None:
        await self.delete(TOPOLOGIES, name)

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Object | None = None,
        media_type: str = "json",
    ) -> bytes:
        response = await self._client.request(
            method,
            path,
            params=_given(query or {}),
            content=None if body is None else msgspec.json.encode(body),
            headers={"Content-Type": f"application/{media_type}"},
        )
        await _check(response)
        return response.content


class _Transport(httpx2.AsyncHTTPTransport):
    """Spaces out each resource's watches, however often a server or a proxy ends them."""

    def __init__(self, tls: ssl.SSLContext, proxy: str | None) -> None:
        limits = httpx2.Limits(
            max_connections=100, max_keepalive_connections=20, keepalive_expiry=_IDLE_CONNECTION_SECONDS
        )
        super().__init__(verify=tls, trust_env=False, proxy=proxy, limits=limits)
        self._next_watch: dict[str, float] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if "watch" in request.url.params:
            await asyncio.sleep(self._next_watch.get(request.url.path, 0) - time.monotonic())
            self._next_watch[request.url.path] = time.monotonic() + WATCH_GAP_SECONDS
        return await super().handle_async_request(request)


def _transport(config: SingleConfig, proxy: str | None = None) -> httpx2.AsyncHTTPTransport:
    tls = verify_cluster(config.cluster, config.user or User(), config.abs_file, trust_env=False)
    # Verify as kubectl does. From Python 3.13 the default also rejects a CA that lacks optional extensions.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return _Transport(tls, proxy)


def _find_config() -> SingleConfig:
    """Never ~/.kube/config: a daemon must not act on whichever cluster its user last looked at."""
    if paths := [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]:
        found = KubeConfig.from_file(next((path for path in paths if Path(path).is_file()), paths[0])).get()
    else:
        found = KubeConfig.from_service_account().get()
    assert found
    return found._replace(user=found.user or User())


def _name_and_labels(namespace: dict[str, Any]) -> tuple[str, Labels]:
    return namespace["metadata"]["name"], namespace["metadata"].get("labels") or {}


def _given(query: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in query.items() if value}


def _stored(answer: bytes) -> Object:
    """The status has said that a write is stored, whatever came with it."""
    with suppress(msgspec.DecodeError):
        return _decode(answer)
    return {}


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Until the end, or a silence. httpx's own would also split at characters that an annotation can hold."""
    rest = b""
    with suppress(httpx2.ReadTimeout):
        async for chunk in response.aiter_bytes():
            *lines, rest = (rest + chunk).split(b"\n")
            for line in filter(None, lines):
                yield line


async def _check(response: httpx2.Response) -> None:
    if response.is_success:
        return
    message = response.reason_phrase
    with suppress(msgspec.DecodeError):
        message = str(_decode(await response.aread()).get("message") or message)
    status, delay = response.status_code, response.headers.get("Retry-After", "")
    raise ApiFailure(f"{message[:500]} (HTTP {status})", status, float(delay) if delay.isdecimal() else 0)


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except ApiFailure:
        raise
    except Exception as error:  # whatever TLS, YAML or a strange reply raises
        strange = isinstance(error, msgspec.DecodeError | KeyError | TypeError | AttributeError)
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise ApiFailure(message, UNREADABLE if strange else 0) from error
