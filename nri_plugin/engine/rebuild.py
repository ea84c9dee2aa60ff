"""Builds a node's state anew from its running containers, for a restart, a reload or a CPU hotplug."""

from collections.abc import Collection, Iterable, Iterator

from nri_plugin.engine.adoption import Adoption, shared_ids
from nri_plugin.engine.environment import Environment
from nri_plugin.engine.mixed_evidence import SavedPlaces
from nri_plugin.engine.pods import one_each
from nri_plugin.engine.state import State
from nri_plugin.formats.record import read_record
from nri_plugin.model.pod import Container, Pod
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.rules.pool import Pool


def rebuild(
    old: State,
    env: Environment,
    pods: Iterable[Pod],
    containers: Collection[Container],
    saved: SavedPlaces | None = None,
) -> State:
    """Return the new state, with its adoption begun. `old` is left as it was."""
    new, earlier = old.successor(env), old.containers.by_id
    # The last pod tells the cgroup driver, and stopped ones may date from before a change of it.
    active = {container.pod_id for container in containers}
    for pod in sorted(pods, key=lambda pod: pod.id in active):
        new.sandboxes.add(pod)
    sandboxes, uids = new.sandboxes.by_id, new.sandboxes.uids
    listed = [(sandboxes[each.pod_id], each) for each in containers if each.pod_id in sandboxes]
    Adoption(new).start(listed, shared_ids(earlier), earlier, saved)
    for pod in one_each(pod for pod in old.sandboxes.by_id.values() if pod.uid not in uids):
        new.end_pod(pod)
    for uid in uids:
        new.review_quota(uid)
    new.notes = {id_: notes for id_, notes in new.notes.items() if id_ in new.containers.by_id}
    new.unread_pods.update(dict.fromkeys((each.uid for each in env.probes.manifests()), frozenset()))
    if env.permissions.release:
        new.desired.to_release = _ids_to_release(old, containers)
    new.desired.to_let_go = set(_ids_to_let_go(old, new))
    return new


def _ids_to_let_go(old: State, new: State) -> Iterator[str]:
    """Yield the containers that a new config has made `cpus: untouched`, but that have settings of ours."""
    for id_, running in new.containers.by_id.items():
        if Pool.of(running.grant.request) != "untouched" or running.grant.request.mode is not Mode.UNTOUCHED:
            continue
        if earlier := old.containers.by_id.get(id_):
            ours = old.env.permissions.cpusets and earlier.grant.request.mode is not Mode.UNTOUCHED
        else:
            record = read_record(running.container.record)
            ours = bool(record.mixed) or 0 < len(running.container.cpus) <= record.exclusive
        if ours or id_ in old.desired.to_let_go:
            yield id_


def _ids_to_release(old: State, containers: Collection[Container]) -> set[str]:
    """Return the containers that may have settings of ours. A dry run leaves all others alone."""
    ids = {each.id for each in containers}
    if old.synchronized or old.containers.by_id:
        return ids if old.env.permissions.cpusets else ids & old.desired.to_release
    return ids if old.env.probes.has_acted() or any(each.record for each in containers) else set()
