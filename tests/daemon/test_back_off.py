"""A container that is in back-off while the plugin restarts."""

import pytest

from nri_plugin.model.pod import QoS
from nri_plugin.topology.shapes import Shape
from tests.support.nri import eventually

MACHINE = Shape(2, 1, 4, 16, 2, 64).build()
BESIDE_DB = {"affinity": "[{level: l3, matchLabels: {app: db}}]"}


def files(node):
    return list((node.sim.root / "run/nri-topology/places").glob("*"))


@pytest.mark.parametrize(
    "details",
    [
        {},
        {"wants": BESIDE_DB},
        {"wants": BESIDE_DB, "qos": QoS.BURSTABLE},
        {"wants": {"smt": "single-thread"}},
    ],
)
async def test_it_lands_where_it_was_though_its_target_has_gone(boot, details):
    node = await boot(MACHINE)
    fillers = [await node.start(f"filler-{n}", 6) for n in range(5)]
    db = await node.start("db", 4, labels={"app": "db"})
    client = await node.start("client", 2, **details)
    was = client.cpus | db.cpus if "qos" in details else client.cpus
    await client.stop()
    for each in (db, *fillers):
        await each.pod.delete()
    await node.restart_daemon()
    assert (await client.restart()).cpus == was


async def test_nothing_is_kept_of_pods_that_have_gone(boot):
    node = await boot(MACHINE)
    seen, unseen = await node.start("seen", 2), await node.start("unseen", 2)
    await eventually(lambda: len(files(node)) == 2)
    await seen.pod.delete()
    await eventually(lambda: len(files(node)) == 1)
    await node.stop_daemon()
    await unseen.pod.delete()
    await node.start_daemon()
    assert files(node) == []


@pytest.mark.parametrize("damage", ["", "{", '{"uid": "UID", "containers": {"main": ["9000", "9000"]}}'])
async def test_a_damaged_file_costs_only_the_hint(boot, damage):
    node = await boot(MACHINE)
    client = await node.start("client", 2)
    await client.stop()
    await node.stop_daemon()
    (file,) = files(node)
    file.write_text(damage.replace("UID", client.pod.sandbox.uid))
    await node.start_daemon()
    assert len((await client.restart()).cpus) == 2
