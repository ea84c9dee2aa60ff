"""The processes and their affinity are real. Only the cgroup that /proc names for them is made up."""

import subprocess

import psutil
import pytest

from nri_plugin.formats.status import ContainerView
from nri_plugin.host.cgroup import verify
from nri_plugin.model.outputs import Class
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.support.machines import write_files

ID = "c0ffee" * 10
FAR_CPU = CpuSet.of([9000])


@pytest.fixture
def check(tmp_path, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:

        def run(cgroup, record, tolerated=EMPTY):
            own = str(child.pid)
            monkeypatch.setattr(verify, "read_text", lambda path: f"0::{cgroup}" * (path.parent.name == own))
            view = ContainerView("ns", "pod", "main", Class.EXCLUSIVE, record, id=ID)
            (result,) = verify.verify([view], tmp_path, tolerated)
            return result.outcome, result.processes

        yield run


@pytest.fixture
def allowed():
    return CpuSet.of(psutil.Process().cpu_affinity())


@pytest.mark.parametrize(
    "cgroup",
    [
        f"/kubepods.slice/kubepods-pod1.slice/cri-containerd-{ID}.scope",
        f"/../../kubepods/pod1/{ID}",
        f"/kubepods.slice/crio-{ID}.scope/container",
        f"/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:{ID}",
    ],
)
def test_processes_are_found_by_their_cgroup(check, allowed, cgroup):
    assert check(cgroup, allowed) == ("match", 1)
    assert check(cgroup, FAR_CPU) == ("mismatch", 1)


def test_the_cpus_that_cri_o_adds_are_no_mismatch(check, allowed, tmp_path):
    write_files(tmp_path, {f"sys/fs/cgroup/kubepods/pod1/{ID}/cpuset.cpus.effective": allowed | FAR_CPU})
    assert check(f"/kubepods/pod1/{ID}", FAR_CPU, tolerated=allowed) == ("match", 1)


def test_crios_monitor_is_not_the_container(check):
    assert check(f"/kubepods.slice/crio-conmon-{ID}.scope", FAR_CPU) == ("unseen", 0)


def test_under_crun_the_nested_cgroup_counts(check, allowed, tmp_path):
    scope = f"kubepods.slice/crio-{ID}.scope"
    files = {"cpuset.cpus.effective": allowed | FAR_CPU, "container/cpuset.cpus.effective": allowed}
    write_files(tmp_path / "sys/fs/cgroup" / scope, files | {"container/cpu.max": "max 100000"})
    assert check(f"/{scope}/container", allowed) == ("match", 1)


def test_a_process_may_narrow_itself_but_its_cgroup_may_not(check, allowed, tmp_path):
    record = allowed | FAR_CPU
    for effective, outcome in ((record, "match"), (allowed, "mismatch")):
        write_files(tmp_path, {f"sys/fs/cgroup/kubepods/pod1/{ID}/cpuset.cpus.effective": effective})
        assert check(f"/kubepods/pod1/{ID}", record) == (outcome, 1)
