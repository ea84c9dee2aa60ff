"""What happens when something is wrong."""

import logging

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.model.outputs import Class, Topic
from nri_plugin.report.log import DecisionLog
from nri_plugin.sim.hostroot import write_files
from nri_plugin.sim.runtime import Rejected
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.support.nri import eventually, grid

ALL = CpuSet.parse("0-15")


async def test_a_refusal_gives_every_reason_and_holds_nothing(boot):
    node = await boot(grid(2, 8))
    with pytest.raises(Rejected) as refusal:
        await node.start("bad", 2, wants={"align": "rack", "smt": "sometimes"})
    assert "rack" in str(refusal.value)
    assert "sometimes" in str(refusal.value)
    with pytest.raises(Rejected, match="NUMA"):
        await node.start("large", 9, wants={"align": "numa"})
    assert await node.pinned() == EMPTY
    assert not (await node.status()).containers


async def test_a_refused_resize_changes_nothing(boot):
    node = await boot(grid(2, 8))
    container = await node.start("a", 4, wants={"align": "numa"})
    was = container.cpus
    with pytest.raises(Rejected, match="NUMA"):
        await container.resize(9)
    assert container.cpus == await node.pinned() == was
    assert (await node.view("a")).class_ is Class.EXCLUSIVE


async def test_with_no_cpus_left_it_runs_shared_and_keeps_its_quota(boot):
    node = await boot(grid(2, 8))
    first, second = await node.start("first", 10), await node.start("second", 6)
    view = await node.view("second")
    assert (view.class_, bool(view.warnings)) == (Class.SHARED, True)
    assert (second.cpus, second.quota) == (ALL - first.cpus, 600_000)


@pytest.mark.parametrize(("wants", "word"), [({"alignn": "l3"}, "align"), ({"cpus": "untouched"}, "trusted")])
async def test_unknown_and_untrusted_settings_are_ignored_with_a_warning(boot, wants, word):
    node = await boot(grid(2, 8))
    assert len((await node.start("a", 2, wants=wants)).cpus) == 2
    assert word in (await node.view("a")).warnings[0]


async def test_a_bug_lets_the_container_run_unadjusted(boot, monkeypatch, caplog):
    node = await boot(grid(2, 8))
    counted = []
    monkeypatch.setattr(DecisionLog, "failed", lambda self, where: counted.append(where))
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "create", lambda *args: 1 / 0)
        unlucky = await node.start("unlucky", 2)
    assert (unlucky.cpus, unlucky.quota) == (ALL, 200_000)
    assert [record.exc_info[0] for record in caplog.records if record.levelno == logging.ERROR] == [
        ZeroDivisionError
    ]
    assert await eventually(lambda: counted) == ["create"]
    caplog.clear()
    assert len((await node.start("next", 2)).cpus) == 2


@pytest.mark.parametrize("strict", ["false", "true"])
async def test_with_every_cpu_reserved_all_run_shared(boot, strict):
    node = await boot(grid(2, 8), f"reservedCPUs: 0-15\nstrictReservation: {strict}")
    assert (await node.start("a", 2)).cpus == (await node.burstable("b")).cpus == ALL
    assert (await node.view("a")).class_ is Class.SHARED
    assert "reserved" in (await node.status()).warnings[0]


async def test_cpusets_are_left_to_kubelets_static_policy(boot, notices):
    node = await boot(grid(2, 8), daemon=False)
    write_files(node.sim.root / "var/lib/kubelet", {"cpu_manager_state": '{"policyName": "static"}'})
    await node.start_daemon()
    pinned, shared = await node.start("a", 2), await node.burstable("b")
    assert (pinned.cpus, shared.cpus, pinned.quota) == (ALL, ALL, 200_000)
    notice = await eventually(lambda: next((each for each in notices if each.topic is Topic.PLACEMENT), None))
    assert (notice.ok, "static" in notice.text) == (False, True)


@pytest.mark.parametrize(
    ("terms", "limit"),
    [
        ("# " + "x" * (16 << 10), "16 KiB"),
        ("- {matchLabels: {a: b}}\n" * 65, "64"),
        ("[" * 33 + "]" * 33, "32"),
        ("- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28)), "16 KiB"),
    ],
    ids=["size", "terms", "nesting", "aliases"],
)
async def test_an_annotation_past_a_limit_is_refused(boot, terms, limit):
    node = await boot(grid(2, 8))
    with pytest.raises(Rejected, match=limit):
        await node.start("a", 2, wants={"affinity": terms})


@pytest.mark.parametrize("key", ["affinity", "anti-affinity"])
async def test_an_annotation_at_its_limits_is_obeyed_to_the_last_term(boot, key):
    node = await boot(grid(2, 8))
    other = await node.start("other", 2, labels={"app": "other"})
    terms = "- {matchLabels: {app: absent}, required: false}\n" * 63 + "- {matchLabels: {app: other}}"
    container = await node.start("a", 2, wants={key: terms.rjust(16 << 10, "\n")})
    assert (container.cpus.first // 8 == other.cpus.first // 8) == (key == "affinity")


@pytest.mark.parametrize("handler", ["kata-qemu", "runsc"])
async def test_kata_and_gvisor_pods_run_shared_and_off_pinned_cpus(boot, handler):
    node = await boot(grid(2, 8))
    sandboxed, pinned = await node.start("vm", 2, handler=handler), await node.start("a", 4)
    view = await node.view("vm")
    assert (view.class_, handler in view.warnings[0], sandboxed.quota) == (Class.SHARED, True, 200_000)
    # The pod's own cgroup holds the virtual machine or the sandbox.
    pod_cpus = sandboxed.pod.cgroup / "cpuset.cpus"
    await eventually(lambda: pod_cpus.exists() and CpuSet.parse(pod_cpus.read_text()) == ALL - pinned.cpus)
    with pytest.raises(Rejected, match=handler):
        await node.start("insistent", 2, handler=handler, wants={"cpus": "exclusive"})


async def test_a_dry_run_decides_but_changes_nothing(boot):
    node = await boot(
        grid(2, 8), "dryRun: true\nplatform: {pods: [{namespaces: [kube-system]}]}", daemon=False
    )
    adopted = await node.start("adopted", 2)
    await node.start_daemon()
    started = [
        adopted,
        await node.burstable("shared"),
        await node.start("pinned", 4),
        await node.start("bad", 2, wants={"align": "rack"}),
        await node.burstable("dns", namespace="kube-system"),
    ]
    assert [len((await node.view(name)).cpus) for name in ("adopted", "pinned")] == [2, 4]
    assert (await node.view("bad")).warnings
    for each in started:
        assert (each.cpus, each.quota >= 0, dict(each.spec.annotations)) == (ALL, True, {})
        assert each.spec.linux.cgroups_path.startswith("/kubepods/")
    assert (adopted.pod.cgroup / "cpu.max").read_text().startswith("200000")
    assert not node.kubelet.cgroup("platform").exists()
