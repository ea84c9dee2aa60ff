"""Events, `status`, `explain` and `doctor` on a real node."""

import pytest

from tests.e2e.harness import CommandFailed, burstable, eventually, guaranteed


def test_describe_and_explain_say_what_happened(node, cluster, plugin):
    cluster.start(burstable("web"), *(guaranteed(name, 3) for name in ("aligned", "worker-1", "worker-2")))
    assert len(cluster.start(guaranteed("misaligned", 4)).l3s) > 1
    cluster.apply(guaranteed("refused", 2, wants={"align": "l3", "smt": "single-thread"}))

    for name, kind in {"aligned": "Normal", "misaligned": "Warning", "refused": "Warning"}.items():
        (event,) = eventually(lambda name=name: cluster.events(name))
        described = cluster.described_events(name)
        print(f"kubectl describe pod {name}\nEvents:{described}")
        assert event["type"] == kind
        assert event["note"] in described
    assert str(node.container("aligned").cpus) in cluster.events("aligned")[0]["note"]
    assert cluster.events("web") == []

    for command in ("status", "explain default/misaligned", "explain default/refused"):
        print(f"nri-topology {command}\n{plugin.cli(command)}")

    before = [cluster.events(name) for name in ("aligned", "misaligned")]
    cluster.delete("refused")  # or it would start while nobody is there to refuse it
    plugin.kill()
    cluster.start(guaranteed("witness", 1))
    eventually(lambda: cluster.events("witness"))
    assert [cluster.events(name) for name in ("aligned", "misaligned")] == before


def test_a_static_pods_event_shows_on_its_mirror(node, cluster, plugin, static_pod):
    static_pod(guaranteed("static", 2))
    cpus = node.container("static-localhost").cpus
    (event,) = eventually(lambda: cluster.events("static-localhost"))
    assert str(cpus) in event["note"]
    eventually(lambda: event["note"] in cluster.described_events("static-localhost"))


def test_verify_notices_a_process_that_is_not_where_we_put_it(node, cluster, plugin):
    db = cluster.start(guaranteed("db", 2), burstable("web"))
    print(plugin.cli("status --verify"))

    def complaint():
        node.run(f"echo 0-15 >/sys/fs/cgroup{db.cgroup}/cpuset.cpus")
        try:
            plugin.cli("status --verify")
        except CommandFailed as failure:
            return str(failure)

    print(text := eventually(complaint))  # the plugin may put it right before the command looks
    assert "exited with 1" in text and "db" in text


def test_doctor_passes_a_healthy_node(node, plugin):
    report = plugin.cli("doctor")
    print(report)
    assert node.containerd in report


def test_doctor_finds_nri_switched_off(stopped_plugin, without_nri):
    with pytest.raises(CommandFailed, match="exited with 1") as failure:
        stopped_plugin.cli("doctor")
    print(failure.value)
    assert "NRI" in str(failure.value)
