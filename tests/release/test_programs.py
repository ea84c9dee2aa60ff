"""A program that was written against a release keeps working."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.release.trees import PROJECT, command, fields, python

SURFACE = Path(__file__).with_name("surface.py")
MACHINE = ("--machine", "epyc-9654-2p-nps1")
CHART = "deploy/helm/nri-topology"


@pytest.fixture(scope="session")
def surfaces(release):
    then = python(release, SURFACE)
    return then, python(PROJECT, SURFACE, stdin="\n".join(then["names"]))


def takes_the_same_calls(old, new):
    def positional(parameters):
        return [(name, kind) for name, kind, _ in parameters if kind != "KEYWORD_ONLY"]

    optional_then, optional_now = ({name: optional for name, _, optional in each} for each in (old, new))
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and optional_then.keys() <= optional_now.keys()
        and all(
            optional or kind.startswith("VAR_") or optional_then.get(name) is False
            for name, kind, optional in new
        )
    )


def works_as_before(old, new):
    if new is None or any(old[key] != new.get(key) for key in old.keys() - {"parameters"}):
        return False
    return "parameters" not in old or takes_the_same_calls(old["parameters"], new["parameters"])


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ([("a", False), ("b", True), ("c", True)], True),
        ([("a", True), ("b", True)], True),
        ([("a", False)], False),
        ([("a", False), ("b", False)], False),
        ([("b", True), ("a", True)], False),
        ([("a", False), ("b", True), ("c", False)], False),
    ],
)
def test_the_check_tells_a_break(new, compatible):
    def spelled(parameters):
        return [[name, "POSITIONAL_OR_KEYWORD", optional] for name, optional in parameters]

    assert takes_the_same_calls(spelled([("a", False), ("b", True)]), spelled(new)) == compatible


def test_names_and_signatures(surfaces):
    then, now = (each["names"] for each in surfaces)
    assert len(then) > 1000 and None not in then.values()
    assert [name for name in then if not works_as_before(then[name], now[name])] == []


def test_commands_and_flags(surfaces):
    then, now = (set(each["flags"]) for each in surfaces)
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
from nri_plugin.policy.config import parse_config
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
