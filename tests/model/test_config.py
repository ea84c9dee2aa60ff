import json
from fnmatch import fnmatchcase

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nri_plugin.model import selectors
from nri_plugin.model.config import Config, parse_config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.selectors import matches_any
from nri_plugin.policy.ledger.pools import Pools
from nri_plugin.support.text import BadInput
from tests.support.rig import SMALL, cpus

CLEAN = "reservedCPUs: 0-1\nstrictReservation: true\nfence: per-container\ntrustedNamespaces: [a, b]\n"


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n---\n", "null", "platform:\nreservedCPUs:\n"])
def test_nothing_means_the_defaults(text):
    assert parse_config(text) == Config()


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("true", "Yes").replace("per-container", "' Per-Container '"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        CLEAN.replace("[a, b]", "a, b"),
    ],
)
def test_a_file_as_people_save_it(data):
    assert parse_config(data) == parse_config(CLEAN)


@pytest.mark.parametrize("value", ["0,8", "'0, 8'", "[0, 8]", "[0-0, '8']", "00,008"])
def test_spellings_of_a_cpulist(value):
    assert parse_config(f"reservedCPUs: {value}").listed_reserved_cpus() == cpus("0,8")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("reservedCpu: 1", "did you mean 'reservedCPUs'"),
        ("platform: {cgrup: x}", "'platform.cgrup': did you mean 'cgroup'"),
        ("reservedCPUs: 3-1", "reservedCPUs"),
        ("reservedCPUs: 0-999999999", "reservedCPUs"),
        ("reservedCores: -1", "reservedCores"),
        ("alignment: strict", "alignment"),
        ("dryRun: maybe", "dryRun"),
        ("memoryHeadroom: 0.05", "memoryHeadroom"),
        ("memoryHeadroom: 100%", "memoryHeadroom"),
        ("platform: {cgroup: ../etc}", "cgroup"),
        ("platform: {cgroup: kubepods}", "cgroup"),
        ("platform: {weight: 0}", "platform.weight"),
        ("platform: {pods: [{matchLabels: {a: b}}]}", "platform.pods[0]"),
        ("dryRun: true\ndryRun: false", "twice"),
        ("dryRun: true\n---\nadopt: cpus", "2 YAML documents"),
        ("- a", "mapping"),
        ("dryRun:\xa0true", "no-break spaces"),
        ("dryRun:true", "'dryRun:true'"),
        ("#" * (1 << 20) + "\n", "1 MiB"),
        ('{"a":' * 40 + "1" + "}" * 40, "32 levels"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_config_names_the_cause(text, cause):
    with pytest.raises(BadInput) as caught:
        parse_config(text)
    assert cause in str(caught.value)


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    merged = "<<: [{reservedCores: 1, dryRun: yes}, {reservedCores: 2, wholeCores: yes}]\ndryRun: no"
    assert parse_config(merged) == Config(reserved_cores=1, whole_cores=True)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ab-[", max_size=3), st.lists(st.text("aAb-*?[]!", max_size=5), max_size=4))
def test_globs_match_as_the_shells_do(name, globs):
    assert matches_any(name, globs) == any(fnmatchcase(name, glob.lower()) for glob in globs)


def test_of_a_long_list_of_globs_only_the_likely_are_compiled(monkeypatch):
    tried = []
    monkeypatch.setattr(selectors, "fnmatchcase", lambda name, glob: tried.append(glob))
    Config(trusted_namespaces=tuple(f"team-{index}-*" for index in range(1000))).trusts("team-77-prod")
    assert tried == ["team-77-*"]


@pytest.mark.parametrize(
    ("config", "kubelet", "reserved"),
    [
        ("", "", "0,8"),
        ("", "7", "7"),
        ("reservedCores: 2", "7", "0-1,8-9"),
        ("{reservedCPUs: 3, reservedCores: 2}", "7", "3"),
    ],
)
def test_where_the_reserved_cpus_come_from(config, kubelet, reserved):
    assert Pools(SMALL, parse_config(config), KubeletSettings(cpus(kubelet))).reserved == cpus(reserved)


def test_reserving_everything_still_leaves_a_shared_pool():
    pools = Pools(SMALL, parse_config("{reservedCPUs: 0-99, strictReservation: true}"))
    assert pools.shareable == SMALL.online and not pools.allocatable and len(pools.warnings) == 2
