import asyncio
import socket
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nri_plugin.engine.engine import Engine
from nri_plugin.model.config import Config
from nri_plugin.model.outputs import Class, Notice, Topic, Trigger
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.report import http
from nri_plugin.report.metrics import PREFIX, Metrics
from nri_plugin.report.ports import LocalityReport
from tests.support.kube import TWO_NODES, decision, eventually, place, refusal, running
from tests.support.rig import no_shares

UP, DOWN = Notice(Topic.RUNTIME, True, "connected"), Notice(Topic.RUNTIME, False, "lost")


class Served:
    def __init__(self):
        self.engine = Engine(TWO_NODES, Config())
        self.metrics = Metrics(self.engine.view, lambda: 3, no_shares, LocalityReport())
        self.squatter = socket.create_server(("127.0.0.1", 0))
        self.port = self.squatter.getsockname()[1]

    def serve(self):
        return running(self.metrics.serve(f"127.0.0.1:{self.port}"))

    async def connect(self):
        async with asyncio.timeout(30):
            while True:
                with suppress(ConnectionRefusedError):
                    return await asyncio.open_connection("127.0.0.1", self.port)
                await asyncio.sleep(0.01)

    async def send(self, request):
        reader, writer = await self.connect()
        writer.write(request)
        try:
            return await reader.read()
        except ConnectionResetError:
            return b""
        finally:
            writer.close()

    async def get(self, path):
        head, _, body = (await self.send(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())).partition(
            b"\r\n\r\n"
        )
        assert f"Content-Length: {len(body)}\r\n".encode() in head
        return int(head.split()[1]), body.decode()

    async def scrape(self):
        return {
            " ".join([sample.name.removeprefix(PREFIX), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families((await self.get("/metrics"))[1])
            for sample in family.samples
        }


@pytest.fixture
async def served():
    node = Served()
    node.squatter.close()
    async with node.serve():
        yield node


async def test_a_refused_resize_is_a_refusal_and_drift_is_counted(served):
    unmet = Reason(Code.UNMET, "its resize was refused")
    for _ in range(3):
        served.metrics.decided(decision(Class.EXCLUSIVE, unmet, refused_resize=frozenset({Code.NO_CPUS})))
    served.metrics.drifted(mended=True)
    counts = {name: value for name, value in (await served.scrape()).items() if "_total " in name}
    assert counts == {"refusals_total no-cpus": 3, "drifts_total true": 1, "drifts_total false": 0}


async def test_what_happened_is_counted(served):
    metrics = served.metrics
    metrics.decided(decision(aligned=True))
    metrics.decided(decision(aligned=True, trigger=Trigger.RESTORED))
    metrics.decided(decision(Class.EXCLUSIVE, Reason(Code.MISALIGNED, "two L3s"), aligned=False))
    metrics.decided(decision(Class.REFUSED, Reason(Code.NO_CPUS, "here"), Reason(Code.NO_CPUS, "and there")))
    metrics.decided(refusal(code=Code.ANTI_AFFINITY))
    metrics.updated(4)
    metrics.failed("create")
    for seconds in (0.001, 0.003, 5):
        metrics.replied("CreateContainer", seconds)
    for notice in (UP, DOWN, UP, Notice(Topic.FENCE, False, "no bus")):
        metrics.noticed(notice)
    expected = {
        "placements_total true exclusive": 1,
        "placements_total false exclusive": 1,
        "warnings_total misaligned": 1,
        "refusals_total no-cpus": 1,
        "refusals_total anti-affinity": 1,
        "container_updates_total": 4,
        "internal_errors_total create": 1,
        "dropped_events_total": 3,
        "reconnects_total": 1,
        "reply_seconds_bucket 0.0005 CreateContainer": 0,
        "reply_seconds_bucket 0.001 CreateContainer": 1,
        "reply_seconds_bucket 2.0 CreateContainer": 2,
        "reply_seconds_count CreateContainer": 3,
        "state_ok runtime": 1,
        "state_ok fence": 0,
    }
    values = await served.scrape()
    assert {name: values.get(name) for name in expected} == expected


async def test_gauges_follow_the_engine_and_name_no_pod(served):
    assert (await served.scrape())["free_cpus 1 numa"] == 8
    served.metrics.decided(place(served.engine, "secret-name", 8))
    values = await served.scrape()
    assert (values["free_cpus 1 numa"], values["largest_aligned_cpus 0 numa"]) == (0, 6)
    assert (values["containers exclusive"], values["shared_pool_cpus"], values["fenced"]) == (1, 8, 0)
    assert not any("secret-name" in name for name in values)


async def test_a_scrape_gives_way_to_containers_that_come_and_go(served, monkeypatch):
    engine, describe = served.engine, served.engine.view.decision
    for name in "abc":
        place(engine, name, 2)

    def describe_and_then_stop(container_id):
        asyncio.get_running_loop().call_soon(engine.stop, "b")
        return describe(container_id)

    monkeypatch.setattr(engine.view, "decision", describe_and_then_stop)
    assert (await served.scrape())["containers exclusive"] == 2


async def test_ready_means_synchronized(served):
    assert [(await served.get(path))[0] for path in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
    served.metrics.noticed(UP)
    assert await served.get("/readyz?verbose") == (200, "ok\n")
    served.metrics.noticed(DOWN)
    assert [(await served.get(path))[0] for path in ("/healthz", "/readyz")] == [200, 503]


async def test_idle_and_garbled_clients_shut_nobody_out(served, caplog):
    idle = [await served.connect() for _ in range(http.MAX_CLIENTS + 5)]
    assert await served.send(b"x" * 100_000) == b""
    assert (await served.send(b"\xff\x00\r\n\r\n")).startswith(b"HTTP/1.1 501")
    assert (await served.get("/healthz"))[0] == 200
    assert await idle[0][0].read() == b""
    for _, writer in idle:
        writer.close()
    assert not caplog.records


async def test_a_busy_port_is_one_warning_and_is_taken_once_free(monkeypatch, caplog):
    monkeypatch.setattr(http, "REBIND_SECONDS", 0.01)
    node = Served()
    async with node.serve():
        await eventually(lambda: caplog.records)
        await asyncio.sleep(0.05)
        node.squatter.close()
        assert (await node.get("/healthz"))[0] == 200
    assert len(caplog.records) == 1


def test_addresses():
    assert [http.parse_listen(each) for each in ("127.0.0.1:1", "[::1]:2", ":3")] == [
        ("127.0.0.1", 1),
        ("::1", 2),
        ("", 3),
    ]
    for bad in ("9847", "host:", "host:99999", "http://host:1"):
        with pytest.raises(ValueError, match="HOST:PORT"):
            http.parse_listen(bad)
