"""Namespaces' labels outlive a restart of the plugin."""

import asyncio

from nri_plugin.host import namespace_labels
from nri_plugin.host.namespace_labels import NamespaceLabels

GOLD = {"tier": "gold"}


async def test_a_restart_with_no_api_still_knows_the_namespaces_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(namespace_labels, "SAVE_SECONDS", 0)
    job = asyncio.create_task(
        NamespaceLabels(tmp_path, {"a": GOLD, "b": GOLD}.get, lambda: ["a"], bool).run()
    )
    while not list(tmp_path.rglob("namespaces.json")):
        await asyncio.sleep(0)
    job.cancel()

    watched, in_use, changes = {}, [], []
    labels = NamespaceLabels(tmp_path, watched.get, lambda: in_use, lambda: changes.append(labels.get("a")))
    labels.refresh()
    assert (labels.get("a"), labels.get("b")) == (GOLD, None)
    in_use.append("a")
    for news in {"a": dict(GOLD), "b": {}}, {"b": GOLD}, {"a": {}}, {}:
        watched |= news
        labels.refresh()
    assert changes == [{}]


def test_a_damaged_file_is_no_file(tmp_path):
    (tmp_path / "run/nri-topology").mkdir(parents=True)
    (tmp_path / "run/nri-topology/namespaces.json").write_text("[")
    assert NamespaceLabels(tmp_path, {}.get, list, bool).get("a") is None
