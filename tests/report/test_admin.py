import asyncio
import json
import socket
import stat
import tempfile
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.model.config import Config
from nri_plugin.model.pod import Container, Pod, QoS, Resources
from nri_plugin.model.reasons import Refused
from nri_plugin.report import admin_server
from nri_plugin.report.admin_client import NoAnswer, ask_status
from nri_plugin.report.ports import LocalityReport
from nri_plugin.topology.shapes import Shape
from tests.support.command import command
from tests.support.machines import write_files
from tests.support.rig import no_shares


@pytest.fixture
def path(monkeypatch):
    monkeypatch.setattr(admin_server, "RETRY_SECONDS", 0.01)
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket
        yield Path(folder, "admin.sock")


@pytest.fixture
def engine():
    engine = Engine(Shape(1, 2, 2, 8, 2, 16).build(), Config())
    for name, millicpu in (("db", 4000), ("big", 12000)):
        pod = Pod(name, name, "shop", name, QoS.GUARANTEED, annotations={"align.topology.nri.io": "l3"})
        engine.run_pod(pod)
        with suppress(Refused):
            engine.create(pod, Container(f"id{name}", name, "main", Resources(millicpu)))
    return engine


@asynccontextmanager
async def serving(path, engine):
    task = asyncio.create_task(admin_server.serve_admin(path, engine.view, no_shares, LocalityReport()))
    await asyncio.sleep(0)  # it listens before it first waits
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def ask(path, *arguments):
    return await asyncio.to_thread(command, *arguments, "--admin-socket", path)


async def test_the_socket_is_private_and_goes_with_the_daemon(path, engine):
    async with serving(path, engine):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert await ask_status(path) == engine.view.snapshot()
    assert not path.exists()


async def test_status_and_explain(path, engine):
    async with serving(path, engine):
        entries = (await ask(path, "status", "-o", "json")).json["containers"]
        picture = await ask(path, "status")
        refusal = await ask(path, "explain", "shop/big")
        unknown = await ask(path, "explain", "shop/bd")
    assert [(each["pod"], each["class"]) for each in entries] == [("db", "exclusive"), ("big", "refused")]
    assert "AA AA" in picture.out
    assert refusal.out.startswith("shop/big/main: refused")
    assert entries[1]["reasons"][0] in " ".join(refusal.out.split())
    assert unknown.status == 2
    assert "did you mean 'shop/db'?" in unknown.err


async def test_verify_falls_back_to_cgroups_and_says_so(path, engine):
    file = "sys/fs/cgroup/kubepods.slice/cri-containerd-iddb.scope/cpuset.cpus.effective"
    async with serving(path, engine):
        assert (
            "Nothing was verified" in (await ask(path, "status", "--verify", "--host-root", path.parent)).out
        )
        for cpus, status, verdict in (
            (engine.view.decision("iddb").cpus, 0, "1 match"),
            ("0-15", 1, "1 differ"),
        ):
            write_files(path.parent, {file: cpus})
            result = await ask(path, "status", "--verify", "--host-root", path.parent)
            assert result.status == status
            assert verdict in result.out
            assert "without hostPID" in " ".join(result.out.split())


@pytest.mark.parametrize("line", [b"\n", b'{"type": "reset"}\n', b"[" * 4000 + b"\n", b"x" * 5000, b"\xff\n"])
async def test_a_bad_request_gets_an_error_and_harms_nobody(path, engine, line):
    async with serving(path, engine):
        reader, writer = await asyncio.open_unix_connection(path)
        with closing(writer):
            writer.write(line)
            assert "error" in json.loads(await reader.readline())
        assert (await ask_status(path)).containers


async def test_a_silent_client_is_dropped(path, engine, monkeypatch):
    monkeypatch.setattr(admin_server, "CLIENT_SECONDS", 0.01)
    async with serving(path, engine):
        reader, writer = await asyncio.open_unix_connection(path)
        with closing(writer):
            assert await reader.read() == b""


async def test_a_stale_socket_is_replaced(path, engine):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    async with serving(path, engine):
        assert (await ask_status(path)).containers


async def test_a_live_socket_is_left_alone_until_its_daemon_goes(path, engine, caplog):
    async with serving(path, engine) as old, serving(path, Engine(engine.view.machine, Config())):
        assert (await ask_status(path)).containers
        assert caplog.text.count("cannot listen") == 1
        old.cancel()
        await asyncio.wait([old])
        while not path.exists():
            await asyncio.sleep(0.01)
        assert not (await ask_status(path)).containers


async def test_a_file_in_the_way_is_kept_and_is_only_a_warning(path, engine, caplog):
    path.write_text("precious")
    async with serving(path, engine) as task:
        with pytest.raises(NoAnswer):
            await ask_status(path)
        assert not task.done()
    assert path.read_text() == "precious"
    assert "cannot listen" in caplog.text
