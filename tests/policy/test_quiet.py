from collections import namedtuple
from itertools import count

import pytest

from nri_plugin.model.config import Config
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.model.reasons import Code
from nri_plugin.policy.allocator.read import read_request
from nri_plugin.policy.rules.quiet import KEY, Quiet

ALL = {"interrupts", "balancing", "c-states"}
IRQ, LOAD, SLEEP = "irq-load-balancing.crio.io", "cpu-load-balancing.crio.io", "cpu-c-states.crio.io"
CRIO = dict.fromkeys((IRQ, LOAD, SLEEP), "disable")
Asked = namedtuple("Asked", "kinds warnings problems")
_ids = map(str, count())


def read(annotations, namespace="kube-system", runtime="containerd"):
    pod = Pod(next(_ids), "uid", namespace, "pod", QoS.GUARANTEED, annotations=annotations)
    request = read_request(pod, "main", Resources(2000), Config(), runtime=runtime)
    return Asked(Quiet.of(request) or set(), request.warnings, request.problems)


@pytest.mark.parametrize(
    ("annotations", "kinds"),
    [
        ({}, set()),
        ({KEY: "none"}, set()),
        ({KEY: " All\r\n"}, ALL),
        ({KEY: "C-States, interrupts,"}, {"c-states", "interrupts"}),
        ({KEY: "all", f"{KEY}/container.main": "balancing"}, {"balancing"}),
        ({f"{KEY}/pod": "all", f"{KEY}/container.main": "none"}, set()),
        ({f"{KEY}/container.other": "all"}, set()),
        (CRIO, ALL),
        ({IRQ: "disable", f"{IRQ}/main": "housekeeping"}, {"interrupts", "housekeeping"}),
        (CRIO | {KEY: "none"}, set()),
        (CRIO | {KEY: "interrupts"}, {"interrupts"}),
        (CRIO | {f"{KEY}/container.other": "none"}, ALL),
        (CRIO | {f"{IRQ}/main": "enable"}, {"balancing", "c-states"}),
        ({f"{LOAD}/main": "true", f"{IRQ}/other": "disable", SLEEP: "enable"}, {"balancing"}),
    ],
)
def test_what_is_asked_for(annotations, kinds):
    assert read(annotations) == (kinds, (), ())


def test_crio_keeps_its_own_annotations():
    assert read(CRIO, runtime="cri-o") == (set(), (), ())
    assert read({KEY: "all"}, runtime="cri-o").kinds == ALL


@pytest.mark.parametrize(
    "annotations", [{KEY: "interrupts"}, {IRQ: "disable"}, {IRQ: "housekeeping"}, {f"{LOAD}/main": "true"}]
)
def test_it_needs_a_trusted_namespace(annotations):
    kinds, (warning,), problems = read(annotations, namespace="default")
    assert not kinds and not problems
    assert "trustedNamespaces" in warning.text and next(iter(annotations)) in warning.text


@pytest.mark.parametrize("value", ["", "yes", "irqs", "none,interrupts", "interrupts balancing"])
def test_a_bad_value_is_a_problem(value):
    kinds, _, (problem,) = read(CRIO | {KEY: value})
    assert not kinds and problem.code is Code.BAD_ANNOTATION and "comma list" in problem.text


@pytest.mark.parametrize(
    "annotations",
    [{LOAD: "housekeeping"}, {SLEEP: "max_latency:10"}, {SLEEP: "true"}, {f"{SLEEP}/main": "disable"}],
)
def test_crios_other_values_are_named_in_a_warning(annotations):
    kinds, (warning,), problems = read(annotations)
    assert not kinds and not problems and next(iter(annotations)).partition("/")[0] in warning.text
