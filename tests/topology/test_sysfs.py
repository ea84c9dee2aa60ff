import json
import shutil
from dataclasses import replace

import pytest

from nri_plugin.formats.machine_file import machine_document
from nri_plugin.formats.status import encode
from nri_plugin.topology import sysfs_files
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from nri_plugin.topology.sysfs import free_hugepages, read_machine
from nri_plugin.topology.sysfs_files import BadTopology
from tests.support.machines import REAL_MACHINES, real_root, right_reading, write_files, write_sysfs

CPU = "sys/devices/system/cpu"
HYBRIDS = {"intel-core-4p8e-hybrid": ["0-7", "8-15"], "intel-i7-1370p-hybrid": ["0-11", "12-19"]}
SMALL = Shape(2, 1, 2, 4, 2, 16).build()


def kinds(root):
    return [str(kind) for kind in read_machine(root).kinds]


@pytest.mark.parametrize("name", REAL_MACHINES)
def test_real_machines_read_right(name):
    read = json.loads(encode(machine_document(read_machine(real_root(name)))))
    assert {key: read[key] for key in right_reading(name)} == right_reading(name)
    assert read["kinds"] == HYBRIDS.get(name, [])


def test_isolated_cpus_and_distances_to_nodes_without_cpus():
    machine = read_machine(real_root("intel-xeon-2s-snc-pmem"))
    assert str(machine.isolated) == "4-7,60-63"
    assert machine.nodes[0].distances == {0: 10, 1: 21, 2: 11, 3: 21, 4: 17, 5: 28}


def test_distances_follow_sparse_node_ids():
    for node in read_machine(real_root("amd-opteron-4s-sparse-nodes")).nodes:
        assert list(node.distances) == [0, 1, 2, 33, 34, 45, 72, 73]
        assert node.distances[node.id] == 10


def test_offline_cpus_are_those_that_exist():
    assert not read_machine(real_root("intel-xeon4108-2s-plain")).offline
    machine = read_machine(real_root("intel-e5-2680v3-cpu0-offline"))
    assert str(machine.offline) == "0-3,21-23"
    assert machine.nodes[0].distances == {1: 10}


def test_a_machine_survives_the_trip_through_sysfs(tmp_path):
    nodes = (replace(SMALL.nodes[0], hugepages={2 << 20: 512, 1 << 30: 2}), SMALL.nodes[1])
    machine = replace(SMALL, nodes=nodes, isolated=CpuSet.parse("3,11"), offline=CpuSet.parse("16"))
    assert read_machine(write_sysfs(tmp_path, machine)) == machine
    write_files(tmp_path, {"sys/devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages": 7})
    assert free_hugepages(tmp_path) == {0: {2 << 20: 7, 1 << 30: 2}, 1: {}}


def test_without_the_online_list_each_cpu_speaks_for_itself(tmp_path):
    write_files(write_sysfs(tmp_path, SMALL) / CPU, {"cpu9/online": 0})
    (tmp_path / CPU / "online").unlink()
    machine = read_machine(tmp_path)
    assert (str(machine.online), str(machine.cores[1])) == ("0-8,10-15", "1")


def test_a_sandbox_that_shows_no_topology_is_one_socket_of_plain_cores(tmp_path):
    write_files(tmp_path / CPU, {"online": "0-2"})
    machine = read_machine(tmp_path)
    assert [str(core) for core in machine.cores] == ["0", "1", "2"]
    assert (machine.sockets, machine.l3, machine.nodes) == ((machine.online,), (), ())


def test_old_kernels_have_masks_only(tmp_path):
    files = {"online": "0-1,32-33"}
    files |= {f"cpu{cpu}/topology/thread_siblings": f"0000000{1 << cpu},0000000{1 << cpu}" for cpu in (0, 1)}
    write_files(tmp_path / CPU, files)
    assert [str(core) for core in read_machine(tmp_path).cores] == ["0,32", "1,33"]


def test_a_root_with_no_cpus_or_a_damaged_list_is_named(tmp_path):
    with pytest.raises(BadTopology, match="no CPUs are listed"):
        read_machine(tmp_path)
    write_files(tmp_path / CPU, {"online": "0-x"})
    with pytest.raises(BadTopology, match="cpu/online does not hold"):
        read_machine(tmp_path)


def test_only_the_first_cpu_of_a_domain_is_read(tmp_path, monkeypatch):
    machine = Shape(2, 1, 2, 16, 4, 16).build()
    write_sysfs(tmp_path, machine)
    read, real = [], sysfs_files.read_text
    monkeypatch.setattr(sysfs_files, "read_text", lambda path: read.append(path.name) or real(path))
    assert read_machine(tmp_path) == machine
    counts = [read.count(name) for name in ("thread_siblings_list", "shared_cpu_list", "package_cpus_list")]
    assert counts == [32, 4, 2]


@pytest.mark.parametrize(
    ("capacities", "expected"),
    [
        ([446, 446, 446, 446, 1024, 1024, 1024, 1024], ["4-7", "0-3"]),
        ([160, 160, 160, 160, 498, 498, 1024, 1024], ["6-7", "4-5", "0-3"]),
        ([718, 718, 997, 997, 731, 731, 1017, 1024], ["2-3,6-7", "0-1,4-5"]),
        ([1024, 1002, 980, 958, 930, 870, 810, 760], []),  # favoured cores
        ([1024, 1024, 1024, 1024, 900, 900, 900, 900], []),
    ],
)
def test_kinds_by_capacity(tmp_path, capacities, expected):
    write_sysfs(tmp_path, Shape(1, 1, 1, 8, 1, 8).build())
    write_files(tmp_path / CPU, {f"cpu{cpu}/cpu_capacity": each for cpu, each in enumerate(capacities)})
    assert kinds(tmp_path) == expected


@pytest.mark.parametrize("online", ["0-15", "0-11,13,15", "0-7"])
def test_faster_cores_of_the_same_build_and_offline_threads_make_no_kind(tmp_path, online):
    write_sysfs(tmp_path, Shape(1, 1, 2, 8, 2, 8).build())
    speeds = {f"cpu{cpu}/cpufreq/cpuinfo_max_freq": 4400000 if cpu < 4 else 3100000 for cpu in range(8)}
    write_files(tmp_path / CPU, speeds | {"online": online})
    assert kinds(tmp_path) == []


@pytest.mark.parametrize(
    ("online", "expected"), [("0-2,4-19", ["0-2,4-11", "12-19"]), ("0,2,4,12-19", ["0,2,4", "12-19"])]
)
def test_a_hybrid_is_still_one_with_threads_offline(tmp_path, online, expected):
    shutil.copytree(real_root("intel-i7-1370p-hybrid"), tmp_path, symlinks=True, dirs_exist_ok=True)
    (tmp_path / CPU / "online").unlink()
    write_files(tmp_path / CPU, {"online": online})
    assert kinds(tmp_path) == expected


def test_intels_own_lists_need_no_frequencies(tmp_path):
    write_sysfs(tmp_path, Shape(1, 1, 1, 8, 1, 8).build())
    write_files(tmp_path / "sys/devices", {"cpu_core/cpus": "0-1", "cpu_atom/cpus": "2-5"})
    assert kinds(tmp_path) == ["0-1", "2-5", "6-7"]
