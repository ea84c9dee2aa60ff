"""What each container counts for, with the pod's spec and without it."""

from dataclasses import replace

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod import CAPPED_MILLICPU, Container, Resources
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.shapes import Shape
from tests.support.rig import BURSTABLE, FLAT, Rig, cpus, resources

with_and_without_api = pytest.mark.parametrize("api", [True, False], ids=["with the API", "without"])


def fixed(cpu, memory="1Gi"):
    amounts = {"cpu": str(cpu), "memory": memory}
    return {"requests": amounts, "limits": amounts}


def container(name, resources=None, **fields):
    return {"name": name, "resources": resources or {}, **fields}


class Node(Rig):
    """Starts pods from their manifests, as kubelet does, and can lose sight of those."""

    def __init__(self, api, machine=FLAT):
        self.api, self.manifests = api, {}
        super().__init__(
            machine, probes=Probes(manifest=lambda uid: (self.api and self.manifests.get(uid)) or None)
        )

    def run(self, wants=None, **spec):
        uid = f"pod{len(self.manifests)}"
        metadata = {"name": uid, "namespace": "default", "uid": uid}
        spec = (self.manifests.setdefault(uid, read_pod({"metadata": metadata, "spec": spec}))).spec
        self.last = self.pod(uid, spec.qos, uid=uid, total=spec.total, wants=wants)
        return [self.add(each.name, each.resources) for each in spec.containers]

    def add(self, name, size):
        return self.create(self.last, size, name)

    @property
    def held(self):
        return len(self.machine.online - self.engine.view.shared_pool)


SIDECAR = container("sidecar", fixed(2), restartPolicy="Always")
BARE = [container("a"), container("b")]


@with_and_without_api
@pytest.mark.parametrize("sidecars", [[SIDECAR], []], ids=["sidecar", "bare"])
def test_a_pod_holds_no_more_than_its_own_total(api, sidecars):
    node = Node(api)
    *pinned, a, b = node.run(resources=fixed(4, "4Gi"), initContainers=sidecars, containers=BARE)
    debugger = node.add("debugger", node.manifests["pod0"].spec.container("a").resources)
    assert node.held == (2 if sidecars else 0 if api else 4)
    assert [len(node.cpus(each)) for each in pinned] == [2] * len(pinned)
    assert (node.quota(b), node.quota(debugger)) == (400_000, 400_000)
    assert (Code.UNKNOWN in node.warnings(b)) == (not api)
    assert node.held * 1000 + node.engine._state.ledger.shared_millicpu == 4000
    assert node.decision(a).class_ is (Class.SHARED if api or sidecars else Class.EXCLUSIVE)

    node.api = False
    assert node.restart_plugin() == [] and node.reconfigure() == []


@with_and_without_api
def test_a_pods_only_container_is_the_pod(api):
    node = Node(api)
    (only,) = node.run(resources=fixed(4), containers=[container("only")])
    assert len(node.cpus(only)) == 4 and not node.warnings(only)


@with_and_without_api
def test_a_burstable_pod_counts_for_its_request_and_not_its_limit(api):
    node = Node(api)
    node.run(resources={"requests": {"cpu": "2"}, "limits": {"cpu": "8"}}, containers=BARE)
    assert node.decision(node.start("too large", 15)).class_ is Class.SHARED
    node.delete(node.engine.view.container_ids()[-1])
    assert len(node.cpus(node.start("db", 14))) == 14


@with_and_without_api
def test_a_container_that_may_burst_is_not_pinned(api):
    node = Node(api)
    (app,) = node.run(resources=fixed(8), containers=[container("app", {"requests": {"cpu": "2"}})])
    assert (node.cpus(app), node.quota(app)) == (FLAT.online, 800_000)
    assert "limit is not its request" in node.decision(app).reasons[0].text
    with pytest.raises(Refused, match="limit is not its request"):
        node.run(
            {"cpus": "exclusive"},
            resources=fixed(8),
            containers=[container("app", {"requests": {"cpu": "2"}})],
        )


@with_and_without_api
def test_a_debug_container_is_never_refused_over_its_pods_annotations(api):
    node = Node(api)
    (main,) = node.run({"cpus": "exclusive", "align": "l3"}, containers=[container("main", fixed(4))])
    debugger = node.add("debugger", Resources())
    assert node.cpus(debugger) == FLAT.online - node.cpus(main) and not node.warnings(debugger)


def test_a_spec_that_comes_late_puts_the_guess_right():
    node = Node(api=False)
    a, b = node.run(resources=fixed(4), containers=BARE)
    node.api = True
    node.engine.pod_changed("pod0")
    node.settle()
    assert (node.held, node.quota(a), node.warnings(a), node.warnings(b)) == (0, 400_000, {}, {})
    node.engine.pod_changed("pod0")
    assert node.settle() == []


@pytest.mark.parametrize("restart", [False, True])
def test_a_resized_pod_is_not_capped_by_its_stale_total(restart):
    node = Node(api=False)
    a, b = node.run(containers=[container("a", fixed(2)), container("b", fixed(2))])
    node.resize(a, 6)
    if restart:
        assert node.restart_plugin() == []
    node.stop(b)
    b = node.add("b", resources(2))
    assert (len(node.cpus(a)), len(node.cpus(b)), node.warnings(b)) == (6, 2, {})


@with_and_without_api
def test_past_the_cap_on_shares_with_no_quota_only_the_spec_knows(api):
    node = Node(api, Shape(2, 1, 12, 96, 2, 768).build())
    node.stop(*node.run(containers=[container("main", fixed(300))]))
    main = node.add("main", replace(resources(300), millicpu=CAPPED_MILLICPU, quota=0))
    assert (len(node.cpus(main)), Code.UNKNOWN in node.warnings(main)) == (
        (300, False) if api else (256, True)
    )


@with_and_without_api
def test_a_cgroup_that_tells_no_class_is_a_warning(api):
    node = Node(api)
    node.delete(*node.run(containers=[container("main", fixed(2))]))
    node.last = node.pods[node.last.id] = replace(node.last, qos=BURSTABLE, cgroup_parent="/elsewhere")
    main = node.add("main", resources(2))
    assert node.decision(main).class_ is (Class.EXCLUSIVE if api else Class.SHARED)
    assert "'/elsewhere' is not named as kubelet" in node.warnings(main)[Code.UNKNOWN]
    assert not any("Burstable" in reason.text for reason in node.decision(main).reasons)


@pytest.mark.parametrize("config", ["", "fence: per-container", "strictReservation: true"])
@pytest.mark.parametrize("preset", ["0", "4-7"])
def test_a_cpuset_that_the_runtime_gave_is_kept(config, preset):
    rig = Rig(config=f"reservedCPUs: 0-1\n{config}")
    pod = rig.pod("infra", BURSTABLE)
    infra = rig.create(pod, 0.1, on=preset)
    db = rig.start("db", 2)
    assert rig.restart_plugin() == [] and rig.reconfigure() == []
    assert rig.cpus(infra) == rig.decision(infra).cpus == cpus(preset)
    big = rig.start("big", 11)
    assert not rig.cpus(infra) & (rig.cpus(big) | rig.cpus(db))


@pytest.mark.parametrize(("runtime", "kept"), [("cri-o", "0-1"), ("containerd", "0-15")])
def test_on_cri_o_a_container_found_on_the_reserved_cpus_stays_there(runtime, kept):
    rig = Rig(config="reservedCPUs: 0-1")
    rig.engine.introduce(runtime)
    infra = rig.start_unseen("infra", 0.1, BURSTABLE, on="0-1")
    rig.engine.synchronize(rig.pods.values(), rig.containers.values())
    rig.settle()
    assert rig.cpus(infra) == cpus(kept)


def test_a_pinned_container_is_told_what_it_has():
    rig = Rig()
    pod = rig.pod("db")
    pinned, shared = (
        rig.engine.create(pod, Container(n, pod.id, n, resources(cpu))) for n, cpu in (("a", 4), ("b", 0.5))
    )
    assert (pinned.env, shared.env) == ({"NRI_TOPOLOGY_CPUS": "4-7", "NRI_TOPOLOGY_MEMS": "0"}, {})


def test_a_pods_only_container_may_request_all_of_it():
    node = Node(api=True)
    (only,) = node.run(resources=fixed(4, "4Gi"), containers=[container("main", {"requests": {"cpu": "4"}})])
    assert len(before := node.cpus(only)) == 4
    node.api = False
    node.restart_plugin()
    assert node.cpus(only) == before
