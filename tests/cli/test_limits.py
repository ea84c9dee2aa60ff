"""The stated limits on configs and manifests, met by the real command under a cap on memory."""

import json
import resource
import subprocess
import sys

import pytest

from tests.support.command import command

MIB = 1 << 20
POD = "kind: Pod\nmetadata: {name: p}\nspec: {containers: [{name: main}]}\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(25))


def nested(levels):
    return f"{POD}extra: {'[' * (levels - 1)}{']' * (levels - 1)}"


def replicas(count):
    template = "{spec: {containers: [{name: main}]}}"
    return f"kind: Deployment\nmetadata: {{name: d}}\nspec: {{replicas: {count}, template: {template}}}"


@pytest.fixture
def plan(tmp_path):
    def plan(manifest=POD, config=""):
        """A number stands for a file of that many bytes, which takes no room on the disk."""
        for name, content in ("manifest", manifest), ("config", config):
            with (tmp_path / name).open("w") as file:
                file.truncate(content) if isinstance(content, int) else file.write(content)
        arguments = tmp_path / "manifest", "--config", tmp_path / "config", "--machine", "xeon-d-1718t-1p"
        return subprocess.run(
            [sys.executable, "-m", "nri_plugin", "plan", *arguments, "-o", "json"],
            capture_output=True,
            text=True,
            timeout=120,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (512 * MIB, 512 * MIB)),
        )

    return plan


def test_files_at_the_limits_of_size_depth_and_ids_are_read_to_the_end(plan):
    result = plan(nested(32).rjust(64 * MIB, "\n"), "reservedCPUs: 3,8-65535".rjust(MIB, "\n"))
    assert result.returncode == 0, result.stderr
    node = json.loads(result.stdout)
    assert (node["reserved"], [each["pod"] for each in node["containers"]]) == ("3", ["p"])


def test_as_many_containers_as_the_limit_are_planned(plan):
    assert len(json.loads(plan(replicas(5000)).stdout)["containers"]) == 5000


@pytest.mark.parametrize(
    ("which", "content", "cause"),
    [
        ("config", 4 << 30, "larger than the limit of 1 MiB"),
        ("config", "a: " + "[" * (MIB - 3), "more than 32 levels"),
        ("config", "<<: [" + "".join(f"{{k{n}: 1}}," for n in range(80_000)) + "]", "unknown key 'k0'"),
        ("config", "reservedCPUs: 0-65536", "past the highest id, 65535"),
        ("manifest", 64 * MIB + 1, "larger than the limit of 64 MiB"),
        ("manifest", nested(33), "more than 32 levels"),
        ("manifest", ALIAS_BOMB, "aliases expand past the limit of 64 MiB"),
        ("manifest", replicas(5001), "limit of 5000 containers"),
    ],
    ids=["config size", "far too deep", "merges", "id", "manifest size", "depth", "aliases", "containers"],
)
def test_input_past_a_limit_is_refused_with_the_cause(plan, which, content, cause):
    result = plan(**{which: content})
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize("value", ["[],", "- []\n", "0,"])
def test_millions_of_tiny_values_are_refused_before_they_are_built(value):
    result = command("plan", "--machine", "graviton4-2p", stdin=value * 6_000_000)
    assert result.status == 2 and "5,000,000 values" in result.err
