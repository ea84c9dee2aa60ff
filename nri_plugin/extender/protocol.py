"""kube-scheduler's extender protocol: JSON over HTTP, with Go's field names."""

import logging
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct, field

from nri_plugin.extender.binding import Failure
from nri_plugin.extender.filtering import SMALL_CLUSTER
from nri_plugin.extender.verbs import Extender
from nri_plugin.formats.kinds import Object
from nri_plugin.support.text import BadInput, describe_size
from nri_plugin.whatif.verdict import PREFIX

MAX_REQUEST_BYTES = 16 << 20
MAX_NODES = 50_000

Name = Annotated[str, Meta(min_length=1, max_length=253)]
T = TypeVar("T")

log = logging.getLogger(__name__)


class _Message(Struct, rename="pascal"):
    pass


class _NodeList(Struct):
    items: Annotated[list[Raw], Meta(max_length=MAX_NODES)] | None = None


class _Metadata(Struct):
    name: Name


class _OfferedNode(Struct):
    metadata: _Metadata


class _Args(_Message):
    """The arguments of filter and prioritize. Without nodeCacheCapable they hold whole Nodes."""

    pod: Object
    node_names: Annotated[list[Name], Meta(max_length=MAX_NODES)] | None = None
    nodes: _NodeList | None = None

    def offered(self) -> dict[str, Raw | None]:
        if self.node_names is not None:
            return dict.fromkeys(self.node_names)
        if self.nodes is None:
            raise BadInput("it needs NodeNames or Nodes")
        return {
            msgspec.json.decode(raw, type=_OfferedNode).metadata.name: raw for raw in self.nodes.items or ()
        }


class _Victims(_Message):
    pods: list[Object] | None = None
    violations: int = field(default=0, name="NumPDBViolations")

    def uids(self) -> list[str]:
        return [pod.get("UID") or _uid(pod) for pod in self.pods or ()]


class _PreemptArgs(_Message):
    pod: Object
    node_name_to_meta_victims: dict[Name, _Victims] | None = None
    node_name_to_victims: dict[Name, _Victims] | None = None


class _BindArgs(_Message):
    pod_name: Name
    pod_namespace: Name
    node: Name
    pod_uid: Name = field(name="PodUID")


class _Priority(_Message, gc=False):
    host: str
    score: int


def _uid(pod: Object) -> str:
    metadata = pod.get("metadata")
    return str(metadata.get("uid", "")) if isinstance(metadata, dict) else ""


class Verbs:
    """Puts an Extender on HTTP. `timed` gets each verb, its HTTP status and the seconds that it took."""

    def __init__(self, extender: Extender, timed: Callable[[str, int, float], None]) -> None:
        self._extender, self._timed = extender, timed

    def routes(self) -> list[web.RouteDef]:
        return [
            self._route("filter", _Args, self._filter),
            self._route("prioritize", _Args, self._prioritize),
            self._route("preempt", _PreemptArgs, self._preempt),
            self._route("bind", _BindArgs, self._bind),
        ]

    async def _filter(self, args: _Args) -> Object:
        offered = args.offered()
        passed, failed, awaited = await self._extender.filter(args.pod, list(offered))
        # kube-scheduler would find no victims where totals are not what is lacking. But it preempts a
        # second time for a pod whose nominated node is called unresolvable.
        hopeless = {name: why for name, why in failed.items() if name != awaited}
        reply: Object = {"FailedNodes": failed, "FailedAndUnresolvableNodes": hopeless, "Error": ""}
        if args.node_names is None:
            return reply | {"Nodes": {"items": [offered[name] for name in passed]}}
        return reply | {"NodeNames": passed}

    async def _prioritize(self, args: _Args) -> list[_Priority]:
        names = list(args.offered())
        scores = await self._extender.prioritize(_uid(args.pod), args.pod, names)
        # A node that is left out scores 0, which spares kube-scheduler a long list.
        listed = names if len(names) <= SMALL_CLUSTER else scores
        return [_Priority(name, scores.get(name, 0)) for name in listed]

    async def _preempt(self, args: _PreemptArgs) -> Object:
        victims = args.node_name_to_meta_victims or args.node_name_to_victims or {}
        proposals = {name: frozenset(map(str, each.uids())) for name, each in victims.items()}
        kept = {
            name: _Victims([{"UID": uid} for uid in sorted(uids)], victims.get(name, _Victims()).violations)
            for name, uids in (await self._extender.preempt(args.pod, proposals)).items()
        }
        return {"NodeNameToMetaVictims": kept}

    async def _bind(self, args: _BindArgs) -> Object:
        await self._extender.bind(args.pod_namespace, args.pod_name, args.pod_uid, args.node)
        return {"Error": ""}

    def _route(self, verb: str, kind: type[T], answer: Callable[[T], Awaitable[Any]]) -> web.RouteDef:
        decoder = msgspec.json.Decoder(kind)
        # kube-scheduler shows a good reply's Error, but only a bad one's status. Two verbs have no Error.
        failed = HTTPStatus.OK if verb in ("filter", "bind") else HTTPStatus.SERVICE_UNAVAILABLE

        async def respond(request: web.Request) -> web.Response:
            try:
                if (request.content_length or 0) > MAX_REQUEST_BYTES:
                    raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, request.content_length or 0)
                return _json(HTTPStatus.OK, await answer(decoder.decode(await request.read())))
            except Failure as failure:
                return _error(failed, str(failure))
            except web.HTTPRequestEntityTooLarge:
                why = f"the request is over {describe_size(MAX_REQUEST_BYTES)}; set nodeCacheCapable: true"
                return _error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, why)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, BadInput) as error:
                return _error(HTTPStatus.BAD_REQUEST, f"not a valid {verb} request: {str(error)[:500]}")

        async def handle(request: web.Request) -> web.Response:
            start, status = time.monotonic(), int(HTTPStatus.INTERNAL_SERVER_ERROR)
            try:
                response = await respond(request)
                status = response.status
                return response
            finally:
                self._timed(verb, status, time.monotonic() - start)

        return web.post(f"/{verb}", handle)


def _json(status: HTTPStatus, body: object) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(body), content_type="application/json")


def _error(status: HTTPStatus, why: str) -> web.Response:
    if status != HTTPStatus.OK:
        log.warning("%s", why)
    return _json(status, {"Error": PREFIX + why})
