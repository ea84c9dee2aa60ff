"""Each command as a process of Windows' Python."""

import asyncio
import importlib
import json
import os
import pkgutil
import sys
import uuid
from asyncio.subprocess import PIPE

import pytest

import nri_plugin
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import MACHINES
from tests.support.cri import FakeRuntime, until, windows

# The real command, but for the bytes in which Windows describes its processors.
ON_96_CPUS = """
from nri_plugin.cli.main import main
from nri_plugin.topology import windows
from tests.support.windows import two_groups_of_48
windows._processor_information = two_groups_of_48
main()
"""

MACHINE = next(iter(MACHINES))
POD = """
apiVersion: v1
kind: Pod
metadata: {name: db}
spec: {containers: [{name: main, resources: {limits: {cpu: 4, memory: 1Gi}}}]}
"""


async def start(*arguments, program=("-m", "nri_plugin")):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("KUBE")}
    return await asyncio.create_subprocess_exec(
        sys.executable, *program, *map(str, arguments), stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
    )


async def run(*arguments, status=(0,)):
    process = await start(*arguments)
    out, errors = (each.decode(errors="replace") for each in await process.communicate())
    assert process.returncode in status and "Traceback" not in errors, out + errors
    return out + errors if process.returncode else out


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(nri_plugin.__path__, "nri_plugin.")]
    assert "nri_plugin.daemon.main" in names
    for name in names:
        # The extender runs only on Linux, and its HTTP library is not installed here.
        if not name.endswith("__main__") and ".extender." not in name:
            importlib.import_module(name)


async def test_topology():
    assert len(CpuSet.parse(json.loads(await run("topology", "-o", "json"))["online"])) == os.cpu_count()
    assert "NUMA" in await run("topology")


async def test_plan(tmp_path):
    (tmp_path / "pod.yaml").write_text(POD)
    [container] = json.loads(await run("plan", tmp_path / "pod.yaml", "--machine", MACHINE, "-o", "json"))[
        "containers"
    ]
    assert (container["class"], len(CpuSet.parse(container["cpus"]))) == ("exclusive", 4)


async def test_demo():
    assert "exclusive" in await run("demo")


async def test_doctor(tmp_path):
    findings = await run("doctor", "--host-root", tmp_path, status=(0, 1))
    assert "CRI" in findings
    assert "cgroup" not in findings


async def test_reset(tmp_path):
    assert "nothing" in (await run("reset", "--host-root", tmp_path)).lower()


async def test_run_needs_cri():
    assert "--cri" in await run("run", status=(2,))


@pytest.fixture
async def runtime(tmp_path):
    runtime = FakeRuntime(tmp_path)
    await runtime.start()
    yield runtime
    await runtime.stop()


async def test_the_daemon_sends_group_masks_through_a_named_pipe(runtime, tmp_path):
    admin = ("--admin-socket", rf"\\.\pipe\{uuid.uuid4().hex}")
    web = runtime.run("web", windows(memory=0))
    arguments = ("run", "--cri", runtime.endpoint, "--host-root", tmp_path, "--listen", "127.0.0.1:0", *admin)
    daemon = await start(*arguments, program=("-c", ON_96_CPUS))
    log = asyncio.create_task(daemon.stderr.read())
    try:
        await runtime.listed()
        whole_group = (1 << 48) - 1
        big = runtime.run("big", windows(94))
        await until(lambda: web.masks == {0: 0b11} and big.masks)
        assert big.masks == {0: whole_group - 0b11, 1: whole_group}

        status = json.loads(await run("status", "-o", "json", *admin))["containers"]
        assert {each["pod"]: each["cpus"] for each in status} == {"big": "2-47,64-111", "web": "0-1"}
        assert "2-47,64-111" in await run("explain", "default/big", *admin)

        runtime.set_state(big, cri.CONTAINER_EXITED)
        await until(lambda: web.masks == {0: whole_group, 1: whole_group})
        socket = runtime.run("socket", windows(48))
        await until(lambda: web.masks == {0: whole_group} and socket.masks == {1: whole_group})
    finally:
        if daemon.returncode is None:
            daemon.kill()
        print(text := (await log).decode(errors="replace"))
    assert "Traceback" not in text
