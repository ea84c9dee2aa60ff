"""Deletes an object that the node no longer publishes."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from nri_plugin.formats.kinds import Resource
from nri_plugin.kube.access import ApiFailure, keep_trying

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

log = logging.getLogger(__name__)


async def withdraw(api: Api, resource: Resource, name: str) -> None:
    try:
        delete = keep_trying(f"delete the {resource.kind}", lambda failure: failure.passing)
        await delete(api.delete, resource, name)
    except ApiFailure as failure:
        if failure.status != 404:
            log.warning("the %s is left behind, out of date: %s", resource.kind, failure)
