"""Starts manifests' pods on an engine, as kubelet and a runtime would."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace as replace_field

from msgspec.structs import replace

from nri_plugin.cli._capacity import Capacity
from nri_plugin.cli._device_manager import DeviceManager, NotAdmitted, Stock, TopologyPolicy
from nri_plugin.engine._fit import Fit, Model
from nri_plugin.engine.changes import Class
from nri_plugin.kube.manifests import Manifests, PodManifest
from nri_plugin.policy._devices import DeviceReport
from nri_plugin.policy.config import Config
from nri_plugin.policy.pools import Kubelet
from nri_plugin.report.views import ContainerView, Snapshot, snapshot
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine

_FINISHES = "an init container: it finishes, and frees its CPUs, before the next container starts"


def rehearse(
    manifests: Manifests,
    machine: Machine,
    config: Config,
    kubelet: Kubelet,
    devices: Mapping[str, CpuSet],
    stock: Stock | None = None,
) -> Snapshot:
    """The node once every pod has started.

    `devices` gives the NUMA nodes of extended resources that never run out, and `stock` those that do.
    """
    given: dict[tuple[str, str], DeviceReport] = {}  # by pod UID and container name
    model = Model(
        machine,
        config,
        kubelet,
        namespace_labels=manifests.namespace_labels,
        devices=lambda uid, name: given.get((uid, name)),
    )
    capacity, manager = Capacity(machine, kubelet), DeviceManager(stock or {}, TopologyPolicy.of(kubelet))
    views: list[ContainerView] = []
    for number, pod in enumerate(manifests.pods):
        try:
            capacity.check(pod.spec)
            counts = manager.admit(pod.spec)
        except NotAdmitted as refusal:
            views += _refused(pod, refusal.args)
            continue
        for spec in pod.spec.containers:
            fixed = Counter(CpuSet.union(devices.get(name, EMPTY) for name in spec.devices))
            counts[spec.name] += fixed
            counts[""] |= fixed
        given |= {(str(number), name): DeviceReport(nodes) for name, nodes in counts.items()}
        views += _views(model.start(replace_field(pod, uid=str(number)), manifests.runtime_handler(pod)))

    # Later pods may have changed what the earlier ones run on.
    now = {view.id: view for view in map(ContainerView.of, model.engine.decisions())}
    running = (view if view.class_ is Class.REFUSED else now.get(view.id, view) for view in views)
    return snapshot(model.engine, running)


def _views(fit: Fit) -> list[ContainerView]:
    return [
        replace(view, finished=True, reasons=(*view.reasons, _FINISHES))
        if view.container in fit.finished
        else view
        for view in map(ContainerView.of, fit.decisions)
    ]


def _refused(pod: PodManifest, reasons: tuple[str, ...]) -> list[ContainerView]:
    names = (spec.name for spec in pod.spec.containers)
    return [
        ContainerView(pod.namespace, pod.name, name, Class.REFUSED, reasons=reasons, warnings=reasons)
        for name in names
    ]
