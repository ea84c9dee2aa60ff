import os
import subprocess
import sys

import jsonschema
import pytest

from nri_plugin import __version__
from nri_plugin.topology.shapes import MACHINES
from tests.support.command import command
from tests.support.machines import write_sysfs

SMALL = "xeon-d-1718t-1p"


def spawn(*arguments, stdin=b"", **environment):
    argv = [sys.executable, *arguments]
    return subprocess.run(argv, input=stdin, capture_output=True, env=os.environ | environment, check=False)


@pytest.fixture
def started(monkeypatch):
    """The options of each daemon that would have been started."""
    options = []
    monkeypatch.setattr("nri_plugin.daemon.main.run", options.append)
    monkeypatch.setattr("nri_plugin.report.log.configure_logging", lambda *_: None)
    return options


def test_version():
    assert command("--version")[:2] == (0, f"nri-topology {__version__}\n")


def test_topology_of_a_host_root_equals_that_of_its_shape(tmp_path):
    write_sysfs(tmp_path, MACHINES[SMALL].build())
    document = command("topology", "--host-root", tmp_path, "-o", "json").json
    assert document == command("topology", "--machine", SMALL.upper(), "-o", "JSON").json
    assert document["cores"] == ["0,4", "1,5", "2,6", "3,7"]
    assert document["numa"] == {"0": {"cpus": "0-7", "memory_bytes": 32 << 30}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("topology --machine epyc-9654", "did you mean 'epyc-9654-2p-nps1'?"),
        ("topology --host-root {tmp}", "no CPUs are listed"),
        ("topology --host-root {tmp}/absent", "does not exist"),
        ("topology -o xml", "xml"),
        ("run --host-root {tmp} --config {tmp}/bad.yaml", "did you mean 'reservedCPUs'?"),
        ("run --host-root {tmp} --config {tmp}/absent.yaml", "absent.yaml: it cannot be read"),
        ("run --host-root {tmp} --listen nowhere", "HOST:PORT"),
        ("run --host-root {tmp} --cri nowhere", "not a CRI endpoint"),
        (f"plan --machine {SMALL} {{tmp}}", "it cannot be read"),
        (f"plan --machine {SMALL} {{tmp}}/bad.yaml", "has no kind"),
        (f"plan --machine {SMALL} --device gpu=3", "nodes among 0"),
        ("status --admin-socket {tmp}/absent.sock", "no daemon is listening"),
        ("explain a/b/c --host-root {tmp}", "write NAMESPACE/POD"),
    ],
)
def test_bad_input_exits_2_with_its_cause(tmp_path, started, arguments, message):
    (tmp_path / "bad.yaml").write_text("reservedCpu: 0")
    result = command(*arguments.format(tmp=tmp_path).split())
    assert (result.status, result.out, started) == (2, "", [])
    assert message in result.err


def test_run_keeps_the_admin_socket_under_the_host_root(tmp_path, started):
    assert (
        command("run", "--host-root", tmp_path, "--socket", tmp_path / "nri", "--listen", "off").status == 0
    )
    (options,) = started
    assert options.admin_socket == tmp_path / "run/nri-topology/admin.sock"
    assert (options.socket, options.listen, options.cri) == (tmp_path / "nri", None, None)


def test_run_takes_no_config_that_can_be_read_only_once(tmp_path, started):
    reader, writer = os.pipe()
    os.close(writer)
    for config in ("-", f"/dev/fd/{reader}"):
        result = command("run", "--host-root", tmp_path, "--config", config, stdin="dryRun: true")
        assert (result.status, "not a pipe" in result.err, started) == (2, True, [])
    os.close(reader)


def test_a_config_that_cannot_be_looked_at_is_named(started, tmp_path):
    result = command("run", "--host-root", tmp_path, "--config", tmp_path / ("x" * 300))
    assert (result.status, "cannot be read" in result.err, started) == (2, True, [])


def test_no_arguments_mean_run_only_under_containerd(started, monkeypatch):
    assert (command().status, started) == (2, [])
    monkeypatch.setenv("NRI_PLUGIN_SOCKET", "3")
    assert (command().status, len(started)) == (0, 1)


def test_run_loads_no_heavy_library(tmp_path):
    script = (
        "import sys; from nri_plugin.daemon import main as daemon; from nri_plugin.cli.main import main;"
        "heavy = {'rich', 'psutil', 'grpc', 'httpx2'};"
        "daemon.run = lambda _: print(*heavy & set(sys.modules), 'ran'); main()"
    )
    assert spawn("-c", script, "run", "--host-root", tmp_path).stdout.split() == [b"ran"]


def test_reset_of_an_untouched_host(tmp_path):
    assert command("reset", "--host-root", tmp_path)[:2] == (0, "Nothing to undo.\n")


def test_the_schema_tells_good_configs_from_bad():
    validator = jsonschema.Draft202012Validator(command("schema").json)
    assert validator.is_valid(
        {"reservedCPUs": "0-1", "platform": {"pods": [{"namespaces": ["kube-system"]}]}}
    )
    for bad in ({"reservedCpus": "0"}, {"alignment": "tight"}, {"platform": {"weight": 0}}):
        assert not validator.is_valid(bad)


def test_the_shell_completes_machines(monkeypatch):
    monkeypatch.setenv("_NRI_TOPOLOGY_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "nri-topology plan --machine gra")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert command().out.split() == ["grace-superchip-2p", "graviton4-2p"]


def test_a_terminal_that_cannot_show_a_name_still_gets_the_picture():
    manifest = "{kind: Pod, metadata: {name: 数据}, spec: {containers: [{name: c}]}}".encode()
    result = spawn("-m", "nri_plugin", "plan", "--machine", SMALL, stdin=manifest, PYTHONIOENCODING="cp437")
    assert result.returncode == 0
    assert rb"default/\u6570\u636e/c" in result.stdout
