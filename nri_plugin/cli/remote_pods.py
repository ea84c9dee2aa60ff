"""Reads the cluster for `pods`: every node's state, and the pods that our scheduler has no node for."""

import time
from collections import defaultdict

from nri_plugin.cli.cluster import Reader
from nri_plugin.cli.remote_status import describe_unbound, scheduler_message
from nri_plugin.cli.render.nodes import NONE_PUBLISHED
from nri_plugin.formats.kinds import PODS, Object
from nri_plugin.formats.node_placement import DISCONNECTED, PLACEMENTS, read_placement
from nri_plugin.formats.status import ContainerView
from nri_plugin.support.text import BadInput, counted
from nri_plugin.whatif.survey import Survey
from nri_plugin.whatif.verdict import PREFIX

_MOST_NAMED = 3


async def survey_cluster(reader: Reader, survey: Survey, all_namespaces: bool) -> list[str]:
    """Fill in the survey, and return what it may have missed. Each state is dropped once it is read."""
    namespace = survey.namespace = "" if all_namespaces else survey.namespace or reader.namespace
    now = time.time()
    doubtful: dict[str, list[str]] = defaultdict(list)  # nodes, by what is wrong

    def add(found: Object) -> None:
        survey.add(placement := read_placement(found))
        if why := survey.unreadable.get(placement.name):
            doubtful[f"left out, as {why}"].append(placement.name)
        elif placement.stale(now) or placement.mode == DISCONNECTED:
            doubtful["stale or disconnected, and shown as last known"].append(placement.name)

    caveats = [] if await reader.all(PLACEMENTS, add) else [NONE_PUBLISHED]
    for why, nodes in doubtful.items():
        names = ", ".join(nodes[:_MOST_NAMED]) + (", ..." if len(nodes) > _MOST_NAMED else "")
        caveats.append(f"{counted(len(nodes), 'node')} ({names}): {why}")
    try:
        unbound = await reader.all(PODS, _turned_away, namespace, fields="spec.nodeName=")
    except BadInput as error:
        caveats.append(f"Pending pods are left out, as {error}")
    else:
        survey.containers += (("", v) for each in unbound for v in each if namespace in ("", v.namespace))
    survey.containers.sort(key=lambda each: (each[1].namespace, each[1].pod, each[1].container))
    return caveats


def _turned_away(pod: Object) -> list[ContainerView]:
    by_us = not pod["spec"].get("nodeName") and PREFIX in scheduler_message(pod)
    return describe_unbound(pod) if by_us else []
