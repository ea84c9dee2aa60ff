"""From kubelet's static policies to the plugin, with no drain."""

import pytest

from tests.e2e.harness import (
    ALL_CPUS,
    RESERVED,
    STATIC_MEMORY,
    CommandFailed,
    burstable,
    eventually,
    guaranteed,
)


def places(node):
    return {key: (each.pid, each.cpus) for key, each in node.containers().items()}


def test_every_process_keeps_its_place(node, cluster, stopped_plugin):
    with node.static_policies(**STATIC_MEMORY):
        cluster.start(burstable("web"), guaranteed("db", 4), guaranteed("cache", 2))
        pinned = node.container("db").cpus | node.container("cache").cpus
        eventually(lambda: node.container("web").cpus == ALL_CPUS - pinned)
        before = places(node)
        assert len(node.container("db").mems) == 1

        stopped_plugin.start()
        with pytest.raises(CommandFailed, match="static"):
            stopped_plugin.cli("doctor")
        assert places(node) == before

    stopped_plugin.start()
    status = stopped_plugin.assert_agrees_with_kernel()
    assert [status[name, "main"]["class"] for name in ("db", "cache")] == ["exclusive"] * 2
    assert places(node) == before
    eventually(lambda: len(node.container("db").mems) == 2)

    new = cluster.start(guaranteed("new", 4))
    assert not new.cpus & (pinned | RESERVED | node.container("web").cpus)
    cluster.delete("db", "cache", "new")
    eventually(lambda: node.container("web").cpus == ALL_CPUS)
