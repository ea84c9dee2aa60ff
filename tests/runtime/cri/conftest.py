import asyncio
from contextlib import suppress

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Abilities
from nri_plugin.model.config import Config
from nri_plugin.runtime.cri import client, serve
from nri_plugin.runtime.cri.endpoint import Endpoint
from nri_plugin.service.ports import Listener
from nri_plugin.support import tasks
from nri_plugin.topology.shapes import Shape
from tests.support.cri import FakeRuntime, until
from tests.support.nri import service_of

TWO_BY_EIGHT = Shape(2, 1, 2, 4, 2, 16).build()


class Plugin(Listener):
    """CRI mode over the real engine, and everything that it reported."""

    def __init__(self, runtime):
        self.runtime, self.task = runtime, None
        self.decisions, self.notices, self.bugs = [], [], []

    async def start(self, machine=TWO_BY_EIGHT, *, on_windows=False, jobs=None, wait=True, **config):
        abilities = Abilities(intercept=False, cgroups=not on_windows)
        self.engine = Engine(machine, Config(**config), abilities=abilities)
        service = service_of(self.engine, listeners=[self])
        self.placer, endpoints = service.placer, [Endpoint.parse(self.runtime.endpoint)]
        self.task = asyncio.create_task(serve.serve_cri(service, endpoints, jobs))
        if wait:
            await self.runtime.listed()

    async def stop(self):
        if self.task:
            self.task.cancel()
            with suppress(asyncio.CancelledError):
                await self.task

    async def placed(self, container):
        """Wait until the container is where the engine wants it, and return that decision."""
        decision = self.engine.view.decision
        await until(lambda: decision(container.id) and decision(container.id).cpus == container.cpus)
        return decision(container.id)

    def warnings(self, container):
        """Those of the last decision that was reported."""
        told = [each.reasons for each in self.decisions if each.container_id == container.id]
        return " ".join(reason.text for reasons in told[-1:] for reason in reasons if reason.warning)

    def decided(self, decision):
        self.decisions.append(decision)

    def noticed(self, notice):
        self.notices.append(notice)

    def failed(self, where):
        self.bugs.append(where)


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name in ("POLL_INTERVAL", "SWEEP_INTERVAL", "RECONNECT_INTERVAL"):
        monkeypatch.setattr(serve, name, 0.01)
    monkeypatch.setattr(tasks, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(tasks, "LAST_RETRY", 0.05)


@pytest.fixture
def impatient(monkeypatch):
    for name in ("LIST_TIMEOUT", "STATUS_TIMEOUT"):
        monkeypatch.setattr(client, name, 0.3)


@pytest.fixture
async def runtime(tmp_path_factory):
    runtime = FakeRuntime(tmp_path_factory.mktemp("cri"))
    await runtime.start()
    yield runtime
    await runtime.stop()


@pytest.fixture
async def plugin(runtime):
    plugin = Plugin(runtime)
    yield plugin
    await plugin.stop()
    assert plugin.bugs == []
