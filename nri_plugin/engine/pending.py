"""The containers that are bound to this node and have yet to run. Others are placed with them in mind."""

from collections.abc import Iterable

from nri_plugin.engine.admission import Admission
from nri_plugin.engine.containers import ContainerIndex
from nri_plugin.model.pod import Container
from nri_plugin.model.pod_spec import as_pod
from nri_plugin.policy.ledger.reservations import Reservations
from nri_plugin.policy.request.request import Request


class PendingPods:
    """Reads the pods that the watch reports, and notes their unstarted containers among the claims."""

    def __init__(self, claims: Reservations) -> None:
        self._claims = claims
        self._unread: dict[str, frozenset[str]] = {}  # by pod UID, the containers that have been read so far

    @property
    def busy(self) -> bool:
        return bool(self._unread)

    def read_later(self, uids: Iterable[str]) -> None:
        self._unread.update(dict.fromkeys(uids, frozenset()))

    def read_one(self, intake: Admission, roster: ContainerIndex) -> None:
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


def note_waiting(claims: Reservations, request: Request) -> None:
    """Adds it to its pod's waiting containers."""
    uid = request.pod.uid
    claims.wait(uid, {**claims.waiting.get(uid, {}), request.name: request}.values())
