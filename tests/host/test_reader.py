import pytest

from nri_plugin.host.cgroup.reader import CgroupKernel
from nri_plugin.model.cgroup_names import cgroup_of
from nri_plugin.service.ports import KernelError
from nri_plugin.sim.hostroot import write_files

IN_SLICE = "kubepods-poda.slice:crio:c1"
SCOPE = cgroup_of(IN_SLICE)
systemd_only = pytest.mark.parametrize("node", ["systemd"], indirect=True)


@pytest.mark.parametrize("levels", [[""], ["", "/container"]], ids=["runc", "crun"])
@systemd_only
async def test_a_quota_is_lifted_through_the_scope_and_below_it(node, levels):
    files = [f"{SCOPE}{level}/cpu.max" for level in levels]
    for file in files:
        node.files.write(file, "300000 100000")
    kernel = CgroupKernel(node.files.root)
    for _ in range(2):
        await kernel.lift_quota(IN_SLICE)
    assert {node.files.read(file) for file in files} == {"max 100000"}
    assert node.systemd.calls == [("SetUnitProperties", "crio-c1.scope")]


@systemd_only
async def test_a_lift_without_effect_is_a_failure(node):
    node.files.write(f"{SCOPE}/cpu.max", "300000 100000")
    node.systemd.kernel_refuses = True
    with pytest.raises(KernelError, match="still shows a quota"):
        await CgroupKernel(node.files.root).lift_quota(IN_SLICE)


async def test_a_quota_is_lifted_under_cgroup_v1(tmp_path):
    cpu = tmp_path / "sys/fs/cgroup/cpu/kubepods/poda/c1"
    write_files(tmp_path / "sys/fs/cgroup/cpuset/kubepods/poda/c1", {"cpuset.cpus": "2-4"})
    write_files(cpu, {"cpu.cfs_quota_us": 300_000, "cpu.cfs_period_us": 100_000})
    await CgroupKernel(tmp_path).lift_quota("/kubepods/poda/c1")
    assert (cpu / "cpu.cfs_quota_us").read_text() == "-1\n"
