"""Reads the cluster with the user's own kubeconfig, and names what stands in the way."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from nri_plugin.formats.kinds import NODES, Object, Resource
from nri_plugin.formats.node_placement import PLACEMENTS, Placement, read_placement
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.kube.kubeconfig import user_context
from nri_plugin.support.text import BadInput

T = TypeVar("T")


class Reader:
    """One cluster's objects. Each method raises BadInput."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self.namespace = namespace  # the context's own

    async def placements(self) -> list[Placement]:
        return sorted(await self.all(PLACEMENTS, read_placement), key=lambda each: each.name)

    async def figures(self, selector: str) -> list[Placement]:
        """Return the placements of the Nodes that a label selector selects, with their states cut off."""
        found = await self.all(PLACEMENTS, lambda each: replace(p := read_placement(each), text=p.text[:1]))
        if selector:
            names = set(await self.all(NODES, lambda each: each["metadata"]["name"], labels=selector))
            found = [each for each in found if each.name in names]
        return sorted(found, key=lambda each: each.name)

    async def all(
        self,
        resource: Resource,
        read: Callable[[Object], T],
        namespace: str = "",
        fields: str = "",
        labels: str = "",
    ) -> list[T]:
        pages = self._api.pages(resource, namespace, fields, labels)
        with self._explained("list", resource):
            return [read(each) async for page, _ in pages for each in page]

    async def one(self, resource: Resource, name: str, namespace: str = "") -> Object | None:
        """Get an object, or None if there is none of that name."""
        with self._explained("get", resource):
            try:
                return await self._api.get(resource, name, namespace)
            except ApiFailure as failure:
                # A missing object's answer names it, and a missing CRD's does not.
                if failure.status == 404 and (resource is not PLACEMENTS or f'"{name}"' in str(failure)):
                    return None
                raise

    @contextmanager
    def _explained(self, verb: str, resource: Resource) -> Iterator[None]:
        name = ".".join(filter(None, (resource.plural, resource.api_version.rpartition("/")[0])))
        try:
            yield
        except ApiFailure as failure:
            if failure.status == 403:
                why = f"you lack the permission to {verb} {name}; the ClusterRole nri-topology-viewer has it"
            elif failure.status == 404 and resource is PLACEMENTS:
                why = f"the cluster has no CRD {name}; set the chart's publishState, or apply deploy/crds"
            elif failure.status == 401:
                why = f"{self._api.server} does not accept your kubeconfig's credentials; log in again"
            else:
                why = f"cannot {verb} {name} at {self._api.server}: {failure}"
            raise BadInput(why) from None


class Access(NamedTuple):
    """The command's --kubeconfig and --context."""

    kubeconfig: Path | None
    context: str | None

    def read(self, job: Callable[[Reader], Awaitable[T]]) -> T:
        context = user_context(self.kubeconfig, self.context)

        async def connected() -> T:
            try:
                api = Api(context)
            except ApiFailure as failure:
                raise BadInput(f"the kubeconfig cannot be used: {failure}") from None
            async with aclosing(api):
                return await job(Reader(api, context.namespace))

        return asyncio.run(connected())


def describe_age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"
