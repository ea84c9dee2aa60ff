"""Profiles that select by a namespace's labels, in the whole daemon."""

from nri_plugin.kube import jobs
from nri_plugin.model.outputs import Topic
from tests.support.kube import configured_api, namespace
from tests.support.nri import eventually, grid

GOLD = "profiles: [{name: gold, namespaceLabels: {tier: gold}, defaults: {cpus: shared}}]"


async def test_a_profile_follows_its_namespace_and_outlives_the_api(boot, notices, tmp_path, monkeypatch):
    with configured_api(tmp_path, monkeypatch) as api:
        api.namespaces = {"default": {"tier": "gold"}}
        node = await boot(grid(1, 8))
        db = await node.start("db", 2)
        node.sim.config.write_text(GOLD)
        await eventually(lambda: any(each.topic is Topic.CONFIG for each in notices))
        assert "the profile 'gold' sets cpus: shared" in (await node.view("db")).reasons

        for tier, count in ("tin", 2), ("gold", 8):
            api.watch.put(("MODIFIED", namespace("default", {"tier": tier})))
            await eventually(lambda: len(db.cpus) == count)  # noqa: B023
        assert "NotKnown" not in api.reasons()
        saved = node.sim.root / "run/nri-topology/namespaces.json"
        await eventually(lambda: saved.exists() and "gold" in saved.read_text())

        monkeypatch.setattr(jobs, "NAMESPACES_SECONDS", 0.01)
        api.denied = {"namespaces"}
        await node.restart_daemon()
        view = await node.view("db")
        assert (view.class_, view.warnings) == ("shared", ())
        await node.start("new", 2, namespace="other")
        assert "not known yet" in (await node.view("new")).warnings[0]
        await node.stop_daemon()
