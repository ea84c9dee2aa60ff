import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nri_plugin.topology.cpuset import EMPTY, CpuSet

ids = st.sets(st.integers(0, 8191) | st.integers(0, 12), max_size=30)


@pytest.mark.parametrize(
    ("text", "written"),
    [("", ""), ("\n", ""), ("0", "0"), ("0,1", "0-1"), (" 8 , 0 - 3,\r\n", "0-3,8"), ("2-5,4-9,7", "2-9")],
)
def test_cpulists_are_read_loosely_and_written_as_linux_does(text, written):
    assert str(CpuSet.parse(text)) == written


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3-1", "backwards"),
        ("-1", "not a number"),
        ("1-", "not a number"),
        ("0 1", "not a number"),
        ("0x1", "not a number"),
        ("\N{ARABIC-INDIC DIGIT THREE}", "not a number"),
        ("0-999999999", "past the highest"),
        ("9" * 5000, "not a number"),
    ],
)
def test_a_bad_cpulist_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        CpuSet.parse(text)


@settings(derandomize=True, deadline=None)
@given(ids, ids)
def test_it_behaves_as_a_set(left, right):
    a, b = CpuSet.of(left), CpuSet.of(right)
    assert list(a) == sorted(left)
    assert (set(a & b), set(a | b), set(a - b)) == (left & right, left | right, left - right)
    assert (len(a), bool(a), a <= b, a == b) == (len(left), bool(left), left <= right, left == right)
    assert a.first == min(left, default=-1)
    assert {id_ for id_ in right if id_ in a} == left & right
    assert CpuSet.union([a, EMPTY, b]) == a | b
    assert CpuSet.parse(str(a)) in {a}
    assert len(str(a).split(",")) == max(1, sum(id_ - 1 not in left for id_ in left))  # no run is split


def test_single_cpus_do_not_collide_in_a_dict():
    assert len({hash(CpuSet.of([cpu])) for cpu in range(8192)}) == 8192
