"""NRI's events: the methods that carry them, and which ones we ask for."""

from collections.abc import Iterable

from nri_plugin.runtime.nri import api_pb2 as api

# RUN_POD_SANDBOX travels as RunPodSandbox, and so on.
METHODS: dict[int, str] = {
    event: name.title().replace("_", "") for name, event in api.Event.items() if event != api.UNKNOWN
}

_KNOWN_TO_EVERY_RUNTIME = (
    api.RUN_POD_SANDBOX,
    api.STOP_POD_SANDBOX,
    api.REMOVE_POD_SANDBOX,
    api.CREATE_CONTAINER,
    api.POST_START_CONTAINER,
    api.UPDATE_CONTAINER,
    api.POST_UPDATE_CONTAINER,
    api.STOP_CONTAINER,
    api.REMOVE_CONTAINER,
)


def mask_of(events: Iterable[int]) -> int:
    return sum(1 << (event - 1) for event in events)


def subscription(runtime: api.ConfigureRequest) -> int:
    """Return the mask of events to ask for. A runtime drops a plugin that asks for one it does not know.

    POST_UPDATE_POD_SANDBOX tells us when a resize has put a pod's quota back. containerd sends it
    from 2.3, which is also the first to state its NRI version. CRI-O never sends it.
    """
    newer = [api.POST_UPDATE_POD_SANDBOX] if runtime.nri_version else []
    return mask_of([*_KNOWN_TO_EVERY_RUNTIME, *newer])
