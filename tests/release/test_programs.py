"""A program that was written against a release keeps working."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.release.trees import PROJECT, command, fields, python

MACHINE = ("--machine", "epyc-9654-2p-nps1")
CHART = "deploy/helm/nri-topology"


LIST_FLAGS = """
import json, typer
from nri_plugin.cli.main import app
commands = typer.main.get_command(app).commands
flags = [(name, (*each.opts, each.envvar)) for name in commands for each in commands[name].params]
print(json.dumps([*commands, *(f"{name} {flag}" for name, spellings in flags for flag in spellings if flag)]))
"""


def test_commands_and_flags(release):
    then, now = (set(python(tree, "-c", LIST_FLAGS)) for tree in (release, PROJECT))
    assert "run --socket" in then and then - now == set()


@pytest.mark.parametrize("arguments", [("schema",), ("topology", "-o", "json", *MACHINE)], ids=lambda a: a[0])
def test_json_fields(release, arguments):
    assert fields(command(release, *arguments)) - fields(command(PROJECT, *arguments)) == set()


def test_doctors_json_fields(release, tmp_path):
    then, now = (
        command(tree, "doctor", "-o", "json", "--host-root", tmp_path) for tree in (release, PROJECT)
    )
    assert fields(then) <= fields(now)
    assert {each["check"] for each in then["findings"]} <= {each["check"] for each in now["findings"]}


def test_its_examples_are_planned_alike(release):
    def outline(plan):
        return [
            (each["pod"], each["container"], each["class"], each["confined"], bool(each["warnings"]))
            for each in plan["containers"]
        ]

    examples = sorted(release.glob("deploy/examples/*.yaml"))
    then, now = (command(tree, "plan", "-o", "json", *MACHINE, *examples) for tree in (release, PROJECT))
    assert fields(then) <= fields(now)
    assert len(outline(then)) > 10 and outline(then) == outline(now)


def test_chart_values(release):
    then, now = (yaml.safe_load((tree / CHART / "values.yaml").read_text()) for tree in (release, PROJECT))
    assert fields(then) - fields(now) == set()


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")
@pytest.mark.parametrize(
    "settings",
    ["hostPID=false", "windows.enabled=true,runtime.criSocket=/run/cri.sock,metrics.alerts.enabled=true"],
)
def test_its_values_file_renders_the_same_objects(release, settings):
    def objects(tree):
        arguments = ["template", tree / CHART, "-f", release / CHART / "values.yaml", "--set", settings]
        text = subprocess.run(["helm", *arguments], capture_output=True, check=True).stdout
        documents = filter(None, yaml.safe_load_all(text))
        # A DaemonSet's selector cannot be changed, so a new one would fail the upgrade.
        return {
            (each["kind"], each["metadata"]["name"], json.dumps(each.get("spec", {}).get("selector")))
            for each in documents
        }

    assert objects(release) <= objects(PROJECT)


READ_CONFIGS = """
import json, sys, msgspec
try:
    from nri_plugin.cli.options import parse_config
except ImportError:
    from nri_plugin.policy.allocator.settings import read_config as parse_config
print(msgspec.json.encode([parse_config(text) for text in json.load(sys.stdin)]).decode())
"""
EVERY_KEY = """\ufeff---\r
reservedCPUs: [0-1, 8]\r
reservedCores: 2\r
strictReservation: Yes\r
exclusive: Annotated\r
alignment: restricted\r
wholeCores: on\r
memoryHeadroom: 12.5 %\r
liftQuota: false\r
fence: per-container\r
fenceHostServices: true\r
trustedNamespaces: kube-system, telco-*\r
sandboxedRuntimes: [kata]\r
adopt: report\r
dryRun: true\r
nodeResourceTopology: true\r
platform: {cgroup: infra.slice, weight: 500, pods: [{namespaceLabels: {a: b}, matchLabels: {c: d}}]}\r
"""


def test_its_config_files_open_whole(release):
    pages = (release / "docs" / name for name in ("config.md", "platform-pods.md"))
    blocks = (text for page in pages for text in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text()))
    files = json.dumps(["", EVERY_KEY, *(text for text in blocks if "kind:" not in text)])
    then, now = (python(tree, "-c", READ_CONFIGS, stdin=files) for tree in (release, PROJECT))
    assert then == [{key: new[key] for key in old} for old, new in zip(then, now, strict=True)]
