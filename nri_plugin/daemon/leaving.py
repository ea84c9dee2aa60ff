"""Resets a node that the plugin is leaving for good, but not one on which it only restarts.

Either way the daemon gets SIGTERM and nothing more, so it asks the API server.
"""

import asyncio
import logging
import os
from pathlib import Path

from nri_plugin.daemon.reset import Sockets, reset
from nri_plugin.formats.kinds import NODES, Object, Resource
from nri_plugin.kube.access import ApiFailure, api_is_configured
from nri_plugin.kube.loader import open_api
from nri_plugin.manifests.fields import Fields
from nri_plugin.manifests.node_filter import NodeFilter
from nri_plugin.support.text import BadInput

log = logging.getLogger(__name__)

TIMEOUT = 7.0
SECOND_LOOK = 2.0  # an upgrade may narrow or delete one DaemonSet just before it creates the next

_DAEMON_SETS = Resource("apps/v1", "DaemonSet", "daemonsets")
_OURS = "app.kubernetes.io/name=nri-topology"


async def reset_if_leaving(host_root: Path, sockets: Sockets) -> None:
    if await _is_leaving():
        log.info("no DaemonSet of the plugin selects this node any more, so it is reset")
        result = await reset(host_root, sockets)
        for line in result.done:
            log.info("%s", line)
        for line in result.failures:
            log.error("%s", line)


async def _is_leaving() -> bool:
    """Return whether it is certain that none of the plugin's DaemonSets selects this node."""
    namespace, node_name = os.environ.get("NRI_TOPOLOGY_NAMESPACE"), os.environ.get("NODE_NAME")
    if not (namespace and node_name and api_is_configured()):
        return False
    try:
        async with asyncio.timeout(TIMEOUT):
            api = await asyncio.to_thread(open_api)
            try:
                for pause in 0, SECOND_LOOK:
                    await asyncio.sleep(pause)
                    node = await api.get(NODES, node_name)
                    daemon_sets = await api.list_all(_DAEMON_SETS, namespace, labels=_OURS)
                    if any(_selects(each, node) for each in daemon_sets):
                        return False
            finally:
                await api.aclose()
    except (ApiFailure, BadInput, KeyError, TimeoutError) as error:
        cause = str(error) or "no answer"
        log.warning("cannot tell whether the plugin returns to this node, so all stays in force: %s", cause)
        return False
    return True


def _selects(daemon_set: Object, node: Object) -> bool:
    template = Fields(daemon_set).section("spec").section("template")
    component = template.section("metadata").texts("labels").get("app.kubernetes.io/component", "")
    if component.startswith("reset") or daemon_set["metadata"].get("deletionTimestamp"):
        return False
    # A cordon or a NoSchedule taint removes no running pod, and Kubernetes' own taints pass.
    evicting = [
        taint
        for taint in (node.get("spec") or {}).get("taints") or ()
        if taint["effect"] == "NoExecute" and not taint["key"].startswith("node.kubernetes.io/")
    ]
    return NodeFilter.of(template.section("spec")).admits(node | {"spec": {"taints": evicting}})
