"""The alerts and the dashboard ask only for what the plugin reports."""

import asyncio
import json
import re
import socket
from collections import Counter
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from deploy.generate import CHART
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.eviction import Evictor
from nri_plugin.extender.metrics import ExtenderMetrics
from nri_plugin.extender.verbs import Extender
from nri_plugin.extender.workers import Workers
from nri_plugin.locality.metrics import families
from nri_plugin.locality.residents import Group, Residents, Totals
from nri_plugin.model.outputs import Class, Decision, Notice, Topic, Trigger
from nri_plugin.model.pod import Pod, QoS
from nri_plugin.model.reasons import WARNING_CODES, Code, Reason
from nri_plugin.report.metrics import Metrics
from nri_plugin.report.ports import LocalityReport
from nri_plugin.service.ports import DeviceLookup
from tests.support.rig import Rig

ALERTS = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
QUERIES = {rule["alert"]: rule["expr"] for rule in ALERTS} | {
    panel["title"]: target["expr"] for panel in PANELS for target in panel["targets"]
}


def locality():
    """Reports a workload with pods in both groups."""
    rig, report = Rig(), LocalityReport()
    residents = Residents(rig.engine.view, "", DeviceLookup(), set())
    residents.totals = {("default", "web", group.value): Totals() for group in Group}
    report.families = lambda: families(residents, Counter())
    return report


async def scrape(engine=None):
    """The samples of a plugin to which a bit of everything has happened."""
    if not engine:
        (rig := Rig()).start("db", 4)
        engine = rig.engine

    async def all_local():
        return dict.fromkeys(engine.view.container_ids(), 1.0)

    metrics = Metrics(engine.view, lambda: 0, all_local, locality())
    pod = Pod("id", "uid", "default", "db", QoS.GUARANTEED)
    reasons = tuple(Reason(code, "") for code in Code)
    for class_ in Class:
        metrics.decided(Decision(pod, "main", "id", class_, Trigger.CREATED, reasons))
    for topic in Topic:
        metrics.noticed(Notice(topic, True, ""))
    metrics.replied("CreateContainer", 0.001)
    metrics.failed("create")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    serving = asyncio.create_task(metrics.serve(address))
    try:
        while True:
            with suppress(OSError):
                page = await asyncio.to_thread(
                    build_opener(ProxyHandler({})).open, f"http://{address}/metrics"
                )
                break
            await asyncio.sleep(0.05)
        with page:
            found = text_string_to_metric_families(page.read().decode())
        return [sample for family in found for sample in family.samples]
    finally:
        serving.cancel()


@pytest.fixture(scope="module")
def samples():
    fleet, workers = Fleet(), Workers()
    extender = ExtenderMetrics(Extender(None, fleet, workers), fleet, Evictor(None, fleet, workers, 0))
    extender.timed("filter", 200, 0.001)
    found = text_string_to_metric_families(extender.page().decode())
    return [*asyncio.run(scrape()), *(sample for family in found for sample in family.samples)]


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_each_metric_and_label_exists(query, samples):
    grouped_by = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
    for name, selector in re.findall(r"(nri_topology_\w+)(\{.*?\})?", query):
        wanted = dict(re.findall(r'(\w+)="(.*?)"', selector))
        found = [each for each in samples if each.name == name and wanted.items() <= each.labels.items()]
        assert found, f"nothing is reported as {name}{selector}"
        assert grouped_by <= {"node", *found[0].labels}  # the ServiceMonitor adds `node`


def test_every_standing_warning_has_an_alert():
    asked = " ".join(rule["expr"] for rule in ALERTS)
    assert all(f'reason="{code}"' in asked for code in set(WARNING_CODES) - {Code.MISALIGNED})
    assert "misaligned_containers" in asked and all(f'topic="{topic}"' in asked for topic in Topic)


async def test_a_warning_is_counted_for_as_long_as_it_stands():
    rig = Rig()
    wide = rig.start("wide", 6)
    rig.reconfigure("profiles: [{name: all, forced: {align: l3}}]")

    async def unmet():
        found = [each for each in await scrape(rig.engine) if each.name == "nri_topology_standing_warnings"]
        return {each.labels["reason"]: each.value for each in found}["unmet"]

    assert await unmet() == 1
    rig.stop(wide)
    assert await unmet() == 0
