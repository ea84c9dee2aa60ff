"""The containers that are bound to this node and have yet to run. Others are placed with them in mind."""

from collections.abc import Iterable

from nri_plugin.engine.intake import Intake
from nri_plugin.engine.roster import Roster
from nri_plugin.policy._spec import PodManifest
from nri_plugin.policy.annotations import concerning_us
from nri_plugin.policy.claims import Claims
from nri_plugin.policy.request import Request
from nri_plugin.policy.workload import Container, Pod, QoS


class Waiting:
    """Reads the pods that the watch reports, and notes their unstarted containers among the claims."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._unread: dict[str, frozenset[str]] = {}  # by pod UID, the containers that have been read so far

    @property
    def busy(self) -> bool:
        return bool(self._unread)

    def read_later(self, uids: Iterable[str]) -> None:
        self._unread.update(dict.fromkeys(uids, frozenset()))

    def read_one(self, intake: Intake, roster: Roster) -> None:
        """One container at a time, as its terms may take long to read."""
        uid = next(iter(self._unread))
        done, manifest = self._unread.pop(uid), intake.probes.manifest(uid)
        if manifest is None or manifest.deleting or manifest.finished:
            self._claims.wait(uid, ())
            return
        for spec in manifest.spec.containers:
            if not (spec.finishes or spec.name in done or roster.find(uid, spec.name)):
                self._unread[uid] = done | {spec.name}
                pod = as_pod(manifest, uid)
                container = Container("", uid, spec.name, spec.resources)
                request = intake.request(pod, container)
                if request.located and (spec.devices or spec.claims):
                    intake.find_devices(request, container)
                note_waiting(self._claims, request)
                return


def note_waiting(claims: Claims, request: Request) -> None:
    """Adds it to its pod's waiting containers."""
    uid = request.pod.uid
    claims.wait(uid, {**claims.waiting.get(uid, {}), request.name: request}.values())


def as_pod(manifest: PodManifest, uid: str, runtime_handler: str = "") -> Pod:
    """The sandbox that kubelet would start for it."""
    qos = manifest.spec.qos
    return Pod(
        id=uid,
        uid=uid,
        namespace=manifest.namespace,
        name=manifest.name,
        qos=qos,
        labels=manifest.labels,
        annotations=concerning_us(manifest.annotations),
        cgroup_parent=cgroup_parent(uid, qos),
        runtime_handler=runtime_handler or manifest.spec.runtime_class,
        total=manifest.spec.total,
    )


def cgroup_parent(uid: str, qos: QoS) -> str:
    return f"/kubepods/pod{uid}" if qos is QoS.GUARANTEED else f"/kubepods/{qos.lower()}/pod{uid}"
