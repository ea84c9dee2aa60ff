"""The Events that the extender posts on the pods that it removes, or binds in doubt."""

import logging
import socket

from nri_plugin.formats.kinds import EVENTS
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.kube.publish.event_queue import event_object
from nri_plugin.kube.publish.events import Event

log = logging.getLogger(__name__)


async def post_once(api: Api, event: Event, action: str) -> None:
    """Post an Event of which a pod gets at most one. A failure is only logged."""
    pod = event.subject
    name = f"{pod.name[:200].rstrip('.-')}.{pod.uid}.{action.lower()}"
    try:
        await api.create(EVENTS, event_object(event, name, action, socket.gethostname()))
    except ApiFailure as failure:
        log.warning("%s/%s gets no %s Event: %s", pod.namespace, pod.name, event.reason, failure)
