"""Nothing that we do holds up the node while a pod takes minutes to stop."""

import pytest

from tests.e2e.harness import L3S, eventually, guaranteed

GRACE = 240


@pytest.fixture
def slow_stop(node, cluster, plugin):
    """Call it to delete a pod that ignores SIGTERM. It returns a test of whether that pod still runs."""
    slow = cluster.start(guaranteed("slow", 1, terminationGracePeriodSeconds=GRACE))

    def running():
        return ("slow", "main") in node.containers()

    def begin():
        cluster.kubectl("delete", "pod", "slow", "--wait=false")
        eventually(lambda: "Killing" in cluster.described_events("slow"))
        return running

    yield begin
    if running():
        node.run(f"kill -9 {slow.pid}")


@pytest.mark.both_drivers
def test_a_reload_during_a_long_stop(node, cluster, plugin, slow_stop, runtime_events):
    db = cluster.start(guaranteed("db", 4))
    still_stopping = slow_stop()

    plugin.configure({"reservedCPUs": str(db.cpus)})
    moved = eventually(lambda: not (now := node.container("db")).cpus & db.cpus and now)
    new = cluster.start(guaranteed("new", 2))

    assert still_stopping()
    assert (moved.pid, len(moved.cpus), len(new.cpus)) == (db.pid, 4, 2)
    assert not new.cpus & (moved.cpus | db.cpus)
    print("starts before and during:", *map(runtime_events.start_seconds, ("db", "new")))


def test_an_upgrade_during_a_long_stop(node, cluster, plugin, slow_stop, runtime_events):
    cluster.start(guaranteed("first", 4))
    db = cluster.start(guaranteed("db", 4))
    cluster.delete("first")  # so that db is not where a newcomer would go
    still_stopping = slow_stop()

    plugin.kill(wait=False)
    eventually(lambda: "waiting up to" in plugin.log())
    cluster.start(guaranteed("new", 4))
    new = eventually(lambda: (now := node.container("new")).cpus in L3S and now)

    assert still_stopping()
    now = node.container("db")
    assert (now.cpus, now.mems, now.quota) == (db.cpus, db.mems, "max") and db.cpus != new.cpus
    print("starts before and during:", *map(runtime_events.start_seconds, ("db", "new")))

    eventually(lambda: not still_stopping(), timeout=2 * GRACE, every=10)
    plugin.wait_ready()
    assert len(cluster.start(guaranteed("later", 2)).cpus) == 2
    assert node.container("new").cpus == new.cpus
    plugin.assert_agrees_with_kernel()
