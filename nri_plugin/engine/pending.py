"""The containers that are bound to this node and have yet to run. Others are placed with them in mind."""

from nri_plugin.engine.requests import find_devices, request_for
from nri_plugin.engine.state import State
from nri_plugin.model.pod import Container, DeviceReport
from nri_plugin.model.pod_spec import as_pod


def read_one_pending(state: State) -> None:
    """Enter one more of them among the reservations. One at a time, as its terms may take long to read."""
    env, uid = state.env, next(iter(state.unread_pods))
    done, manifest = state.unread_pods.pop(uid), env.probes.manifest(uid)
    if manifest is None or manifest.deleting or manifest.finished:
        state.reservations.cancel_pending(uid)
        return
    for spec in manifest.spec.containers:
        if not (spec.finishes or spec.name in done or state.containers.find(uid, spec.name)):
            state.unread_pods[uid] = done | {spec.name}
            container = Container("", uid, spec.name, spec.resources)
            request = request_for(env, as_pod(manifest, uid), container)
            if request.located and (spec.devices or spec.claims):
                find_devices(env, request, container)
                if request.devices.unlocated and (planned := env.domains.numa.split(request.hint.mask)):
                    # kubelet is not asked before its sandbox starts, so the scheduler's plan has to do.
                    request.devices = DeviceReport({node.id: cpus.bit_count() for node, cpus in planned})
            state.reservations.add_pending(request)
            return
