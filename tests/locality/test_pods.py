"""Which pods are ordinary, what they need, and what they are called."""

import pytest

from nri_plugin.locality.pods import is_held_out, workload_of
from nri_plugin.model.config import parse_config
from nri_plugin.model.pod import Pod, QoS
from nri_plugin.support.text import BadInput


def pod(name="web", uid="uid", labels=None):
    return Pod("id", uid, "default", name, QoS.BURSTABLE, labels or {})


@pytest.mark.parametrize(
    ("name", "labels", "workload"),
    [
        ("my-web-5d9c7-x7k2p", {"pod-template-hash": "5d9c7", "app": "other"}, "my-web"),
        ("db-12", {"statefulset.kubernetes.io/pod-name": "db-12", "controller-revision-hash": "db-7"}, "db"),
        ("agent-x7k2p", {"controller-revision-hash": "7"}, "agent"),
        ("report-29012345-x7k2p", {"job-name": "report-29012345"}, "report"),
        ("web-1", {"app": "web"}, "web"),
        ("lone", {}, "lone"),
    ],
)
def test_replicas_share_a_workload(name, labels, workload):
    assert workload_of(pod(name, labels=labels)) == workload


def test_a_larger_holdout_only_adds_pods():
    none, tenth, half, every = (
        {n for n in range(2000) if is_held_out(pod(uid=f"uid-{n}"), share)} for share in (0, 0.1, 0.5, 1)
    )
    assert not none and tenth < half and len(every) == 2000
    assert 170 < len(tenth) < 230 and 930 < len(half) < 1070


@pytest.mark.parametrize(("text", "share"), [("0", 0), ("0%", 0), ("' 2.5 % '", 0.025), ("100%", 1)])
def test_holdout_is_a_percentage(text, share):
    assert parse_config(f"locality: {{holdout: {text}}}").locality.held_out == share


@pytest.mark.parametrize("text", ["10", "0.1", "101%", "-1%", "half", "[1]"])
def test_any_other_holdout_is_an_error(text):
    with pytest.raises(BadInput, match="holdout"):
        parse_config(f"locality: {{holdout: {text}}}")
