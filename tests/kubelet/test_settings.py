import os
import shutil

import pytest

from nri_plugin.kubelet.settings import CONFIG_FILES, KubeletFacts, KubeletReader, read_kubelet
from tests.support.machines import write_files

CONFIG = "var/lib/kubelet/config.yaml"
USUAL = """kind: KubeletConfiguration
cgroupDriver: systemd
reservedSystemCPUs: "0-1,8"
kubeReserved: {cpu: 500m, memory: 1Gi}
systemReserved: {cpu: 1.1}
"""


def read(root, files):
    write_files(root, files)
    return read_kubelet(root)


def test_an_empty_root_says_that_nothing_was_seen(tmp_path):
    assert read_kubelet(tmp_path) == read_kubelet(tmp_path / "missing") == KubeletFacts()


@pytest.mark.parametrize("path", CONFIG_FILES)
def test_the_config_is_found_where_distributions_keep_it(tmp_path, path):
    facts = read(tmp_path, {path[1:]: USUAL})
    assert (str(facts.reserved_cpus), facts.reserved_millicpu, facts.cgroup_driver) == (
        "0-1,8",
        1600,
        "systemd",
    )
    assert (facts.config_seen, facts.static_cpu_policy, facts.sources) == (True, False, (path,))


@pytest.mark.parametrize(
    "text",
    [USUAL.replace("\n", "\r\n"), "\ufeff" + USUAL, f"---\n{USUAL}---\n", '{"reservedSystemCPUs": "0,1, 8"}'],
)
def test_files_as_people_save_them(tmp_path, text):
    assert str(read(tmp_path, {CONFIG: text}).reserved_cpus) == "0-1,8"


def test_drop_ins_merge_in_order(tmp_path):
    facts = read(
        tmp_path,
        {
            CONFIG: USUAL,
            "etc/kubernetes/kubelet.conf.d/20-b.conf": "reservedSystemCPUs: 3",
            "etc/kubernetes/kubelet.conf.d/10-a.conf": "reservedSystemCPUs: 2\nkubeReserved: {memory: 2Gi}",
            "etc/kubernetes/kubelet.conf.d/30-c.conf.bak": "reservedSystemCPUs: 4",
        },
    )
    assert (str(facts.reserved_cpus), facts.reserved_millicpu) == ("3", 1600)


def test_the_command_line_names_the_files_and_beats_them(tmp_path):
    flags = (
        "--config /opt/k.yaml --v=2 --reserved-cpus=4-5 --root-dir=/data/k --kube-reserved=memory=1Gi,cpu=2"
    )
    facts = read(
        tmp_path,
        {
            "proc/1/cmdline": "/sbin/init\0--reserved-cpus=9\0",
            "proc/77/comm": "kubelet",
            "proc/77/status": "Uid:\t0\t0\nNSpid:\t77",
            "proc/77/cmdline": "\0".join(["/usr/bin/kubelet", *flags.split(), ""]),
            CONFIG: "cgroupDriver: cgroupfs",
            "opt/k.yaml": USUAL,
            "data/k/memory_manager_state": '{"policyName":"Static","machineState":{}}',
        },
    )
    assert (str(facts.reserved_cpus), facts.reserved_millicpu, facts.cgroup_driver) == (
        "4-5",
        3100,
        "systemd",
    )
    assert (facts.root_dir, facts.static_memory_policy, facts.static_cpu_policy) == ("/data/k", True, False)


@pytest.mark.parametrize(
    ("files", "static"),
    [
        ({CONFIG: "cpuManagerPolicy: static"}, True),
        ({"var/lib/kubelet/cpu_manager_state": '{"policyName":"static","defaultCpuSet":"0-7"}'}, True),
        ({"var/lib/kubelet/cpu_manager_state": '{"policyName":"none","defaultCpuSet":""}'}, False),
        ({"etc/default/kubelet": 'KUBELET_EXTRA_ARGS="--cpu-manager-policy=static"'}, True),
        ({"etc/default/kubelet": '# KUBELET_EXTRA_ARGS="--cpu-manager-policy=static"'}, False),
        ({CONFIG: "cpuManagerPolicy: static", "etc/default/kubelet": "A=--cpu-manager-policy=none"}, False),
    ],
)
def test_the_static_policy_is_noticed_wherever_it_is_set(tmp_path, files, static):
    assert read(tmp_path, files).static_cpu_policy is static


@pytest.mark.parametrize(
    "text",
    [
        "a: [",
        "- a list",
        "reservedSystemCPUs: many",
        "kubeReserved: {cpu: inf}",
        "kubeReserved: {cpu: x}",
        "\0",
        "a" * (2 << 20),
    ],
    ids=range(7),
)
def test_a_broken_file_is_a_problem_and_never_an_error(tmp_path, text):
    facts = read(tmp_path, {CONFIG: text})
    assert (len(facts.problems), facts.reserved_millicpu, len(facts.reserved_cpus)) == (1, 0, 0)


def test_nothing_outside_the_root_is_read_and_no_pipe_is_waited_on(tmp_path):
    write_files(tmp_path, {"outside.yaml": USUAL, "root/var/lib/kubelet/other": ""})
    (tmp_path / "root" / CONFIG).symlink_to(tmp_path / "outside.yaml")
    os.mkfifo(tmp_path / "root/var/lib/kubelet/cpu_manager_state")
    facts = read_kubelet(tmp_path / "root")
    assert not facts.reserved_cpus
    assert "leads out" in facts.problems[0]
    assert not read(tmp_path / "root", {"etc/default/kubelet": "A=--config=../outside.yaml"}).reserved_cpus


STATIC_PROCESS = {"proc/9/comm": "kubelet", "proc/9/cmdline": "kubelet\0--cpu-manager-policy=static\0"}


@pytest.mark.parametrize("status", ["Uid:\t0\t0\nNSpid:\t9\t1", "Uid:\t1000\t1000\nNSpid:\t9"])
def test_a_pod_or_a_user_cannot_pose_as_kubelet(tmp_path, status):
    assert not read(tmp_path, STATIC_PROCESS | {"proc/9/status": status}).static_cpu_policy


def test_flags_hold_while_kubelet_restarts(tmp_path):
    write_files(tmp_path, STATIC_PROCESS)
    reader = KubeletReader(tmp_path)
    assert reader.read().static_cpu_policy
    shutil.rmtree(tmp_path / "proc/9")
    assert reader.read().static_cpu_policy
    write_files(tmp_path, {"proc/10/comm": "kubelet", "proc/10/cmdline": "kubelet\0"})
    assert not reader.read().static_cpu_policy


@pytest.mark.parametrize(
    "files",
    [
        {"var/lib/kubelet/config.yaml": "maxPods: 1\nmaxPods: 2\nreservedSystemCPUs: 0-1,8-9"},
        {"etc/rancher/k3s/config.yaml": 'kubelet-arg: ["reserved-cpus=0-1,8-9"]'},
        {"etc/systemd/system/kubelet.service.d/20.conf": 'Environment="ARGS=--reserved-cpus=0-1,8-9"'},
        {"etc/systemd/system/k3s.service.d/20.conf": "ExecStart=k3s --kubelet-arg=reserved-cpus=0-1,8-9"},
        {
            "etc/systemd/system/k3s.service": "ExecStart=k3s server --config /opt/k3s.yaml",
            "opt/k3s.yaml": 'kubelet-arg: ["reserved-cpus=0-1,8-9"]',
        },
    ],
    ids=["a key twice", "k3s", "a drop-in", "k3s's drop-in", "k3s's config elsewhere"],
)
def test_other_tools_files_are_read_as_those_tools_read_them(tmp_path, files):
    write_files(tmp_path, files)
    assert str(read_kubelet(tmp_path).reserved_cpus) == "0-1,8-9"


def test_a_config_that_is_named_and_cannot_be_seen_is_a_problem(tmp_path):
    write_files(tmp_path, {"etc/rancher/k3s/config.yaml": "kubelet-arg: [config=/opt/kubelet.yaml]"})
    assert read_kubelet(tmp_path).problems == ("/opt/kubelet.yaml is in use, but is not visible here",)


RESERVE = "reservedSystemCPUs: 0-3"
SNAP = "var/snap/microk8s"
LAYOUTS = {
    "EKS": {
        "etc/kubernetes/kubelet/config.json": '{"maxPods": 17}',
        "etc/kubernetes/kubelet/config.json.d/40-nodeadm.conf": '{"reservedSystemCPUs": "0-3"}',
    },
    "Bottlerocket": {"etc/kubernetes/kubelet/config": RESERVE},
    "OpenShift": {"etc/kubernetes/kubelet.conf": RESERVE},
    "Talos": {"etc/kubernetes/kubelet.yaml": RESERVE},
    "GKE": {"home/kubernetes/kubelet-config.yaml": RESERVE},
    "k0s": {"run/k0s/kubelet/config.yaml": RESERVE},
    "RKE2": {"etc/rancher/rke2/config.yaml": "kubelet-arg: [reserved-cpus=0-3]"},
    "MicroK8s": {f"{SNAP}/current/args/kubelet": "--v=2\n--reserved-cpus=0-3\n"},
    "MicroK8s with a config": {
        f"{SNAP}/current/args/kubelet": "--config=${SNAP_DATA}/args/kubelet.yaml",
        f"{SNAP}/current/args/kubelet.yaml": RESERVE,
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_distributions_reservation_is_found(tmp_path, name):
    facts = read(tmp_path, LAYOUTS[name])
    assert (str(facts.reserved_cpus), facts.config_seen, facts.problems) == ("0-3", True, ())


@pytest.mark.parametrize("root_dir", ["var/lib/k0s/kubelet", f"{SNAP}/common/var/lib/kubelet"])
def test_a_distributions_own_root_directory_is_found(tmp_path, root_dir):
    facts = read(tmp_path, {f"{root_dir}/cpu_manager_state": '{"policyName":"static"}'})
    assert (facts.root_dir, facts.static_cpu_policy) == (f"/{root_dir}", True)


def test_kubeadms_kubeconfig_is_not_taken_for_openshifts_config(tmp_path):
    assert not read(tmp_path, {"etc/kubernetes/kubelet.conf": "kind: Config\nclusters: []"}).config_seen
