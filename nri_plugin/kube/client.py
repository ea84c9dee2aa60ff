"""The client of the Kubernetes API. Load it with `loader.open_api`: it is heavy."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress

import httpx2
import msgspec

from nri_plugin.formats.kinds import MANAGER, Object, Resource
from nri_plugin.kube.access import UNREADABLE, ApiFailure
from nri_plugin.kube.kubeconfig import KubeContext, service_context
from nri_plugin.kube.transport import KubeTransport, Route
from nri_plugin.support.text import BadInput

_PAGE = 200
_TIMEOUT_SECONDS = 10.0
WATCH_GAP_SECONDS = 1.0  # between two watches of a resource, however often a server or a proxy ends them

_decode = msgspec.json.Decoder(Object).decode


class Api:
    """Calls to one API server, with objects as plain dictionaries. Each raises ApiFailure, and nothing else.

    `fields` and `labels` are selectors, as kubectl takes them. With no namespace, a list covers them all.
    """

    def __init__(self, context: KubeContext | None = None) -> None:
        with _failures():
            context = context or service_context()
            self.server = context.cluster.server
            self._transport = KubeTransport(context)
            self._client = httpx2.AsyncClient(
                base_url=self.server,
                headers={"User-Agent": MANAGER},
                timeout=_TIMEOUT_SECONDS,
                trust_env=False,
                transport=self._transport,
            )
        self._next_watch: dict[Resource, float] = {}

    async def aclose(self) -> None:
        await self._client.aclose()

    async def direct_route(self) -> Route | None:
        """Return how another client can reach the server, if that is simple."""
        with _failures():
            return await self._transport.direct_route()

    async def get(self, resource: Resource, name: str, namespace: str = "") -> Object:
        with _failures():
            return _decode(await self._call("GET", resource.path(namespace, name)))

    async def pages(
        self, resource: Resource, namespace: str = "", fields: str = "", labels: str = "", stale: bool = False
    ) -> AsyncIterator[tuple[list[Object], str]]:
        """Yield each page's objects, with the version to watch from. `stale` allows a cached list."""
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
        self, resource: Resource, version: str, fields: str, on_open: Callable[[], None], patience: float
    ) -> AsyncGenerator[tuple[str, Object], None]:
        """Yield each change: ADDED, MODIFIED or DELETED, and the object.

        It carries on over a new connection when the server ends one, or is silent for `patience` seconds.
        """
        query = {"watch": "true", "allowWatchBookmarks": "true", "fieldSelector": fields}
        with _failures():
            while True:
                await asyncio.sleep(self._next_watch.get(resource, 0) - time.monotonic())
                self._next_watch[resource] = time.monotonic() + WATCH_GAP_SECONDS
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
            return _stored(await self._call("POST", path, {"fieldManager": MANAGER}, resource.typed(body)))

    async def apply(self, resource: Resource, body: Object, dry_run: bool = False) -> Object:
        """Server-side apply, which takes over any field that another manager has."""
        query = {"fieldManager": MANAGER, "force": "true", "dryRun": "All" if dry_run else ""}
        with _failures():
            path = resource.path(body["metadata"].get("namespace", ""), body["metadata"]["name"])
            return _stored(await self._call("PATCH", path, query, resource.typed(body), "apply-patch+yaml"))

    async def patch(
        self, resource: Resource, name: str, body: Object, namespace: str = "", strategic: bool = False
    ) -> Object:
        """A JSON merge patch. A `strategic` one merges lists too, by their keys."""
        media_type = "strategic-merge-patch+json" if strategic else "merge-patch+json"
        with _failures():
            path, query = resource.path(namespace, name), {"fieldManager": MANAGER}
            return _stored(await self._call("PATCH", path, query, body, media_type))

    async def delete(
        self, resource: Resource, name: str, namespace: str = "", options: Object | None = None
    ) -> None:
        with _failures():
            await self._call("DELETE", resource.path(namespace, name), body=options)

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


def _given(query: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in query.items() if value}


def _stored(answer: bytes) -> Object:
    """Decode the answer to a write. The write succeeded even if its answer is unreadable."""
    with suppress(msgspec.DecodeError):
        return _decode(answer)
    return {}


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Yield lines until the end or a timeout. httpx would also split at characters that JSON may hold."""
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
    except BadInput as error:
        raise ApiFailure(str(error)) from None
    except Exception as error:  # whatever TLS, YAML or a strange reply raises
        strange = isinstance(error, msgspec.DecodeError | KeyError | TypeError | AttributeError)
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise ApiFailure(message, UNREADABLE if strange else 0) from error
