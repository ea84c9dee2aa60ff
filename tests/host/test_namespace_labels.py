"""Namespaces' labels outlive a restart of the plugin."""

import asyncio

from nri_plugin.host import namespace_labels
from nri_plugin.host.namespace_labels import NamespaceLabels

GOLD = {"tier": "gold"}


async def test_a_restart_with_no_api_still_knows_the_namespaces_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(namespace_labels, "SAVE_SECONDS", 0)
    job = asyncio.create_task(NamespaceLabels(tmp_path, {"a": GOLD, "b": GOLD}.get, lambda: ["a"]).run())
    while not list(tmp_path.rglob("namespaces.json")):
        await asyncio.sleep(0)
    job.cancel()

    watched, in_use = {}, []
    labels = NamespaceLabels(tmp_path, watched.get, lambda: in_use)
    assert not labels.refresh() and (labels.get("a"), labels.get("b")) == (GOLD, None)
    in_use.append("a")
    watched |= {"a": dict(GOLD), "b": {}}
    assert not labels.refresh()
    watched["a"] = {}
    assert labels.refresh() and labels.get("a") == {}


def test_a_damaged_file_is_no_file(tmp_path):
    (tmp_path / "run/nri-topology").mkdir(parents=True)
    (tmp_path / "run/nri-topology/namespaces.json").write_text("[")
    assert NamespaceLabels(tmp_path, {}.get, list).get("a") is None
