import json
import os
import shutil
import subprocess

import pytest
import typer
import yaml

from deploy import generate
from nri_plugin import __version__
from nri_plugin.cli.main import app
from nri_plugin.model.annotation_keys import concerning_us
from nri_plugin.model.config import Config, parse_config
from tests.support.chart import helm_template, host_paths, needs_helm, pod_of, render

PLATFORM = {"platform": {"pods": [{"namespaces": ["kube-system"]}]}}
EVERYTHING = {
    "config": PLATFORM | {"reservedCPUs": "0-1", "fenceHostServices": True},
    "kubelet": {"rootDir": "/data/kubelet/", "configFile": "/etc/kubelet.yaml"},
    "metrics": {
        option: {"enabled": True, "labels": {"release": "prometheus"}}
        for option in ("serviceMonitor", "alerts", "dashboard")
    },
    "windows": {"enabled": True},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "fast"},
    "env": {"KUBERNETES_SERVICE_PORT": 6443},
}


def test_the_charts_generated_files_are_up_to_date():
    for path, text in generate.chart_files().items():
        assert path.read_text() == text, "run `make manifests`"


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((generate.CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@needs_helm
def test_the_plain_manifests_equal_the_charts_output():
    def objects(text):
        return sorted(yaml.safe_load_all(text), key=lambda each: each["kind"])

    for path, text in generate.manifests().items():
        assert objects(path.read_text()) == objects(text), "run `make manifests`"


def test_the_plugin_runs_everywhere_with_little_privilege():
    objects = render()
    pod = pod_of(objects)
    security = pod["containers"][0]["securityContext"]
    assert security["capabilities"] == {"drop": ["ALL"]}
    assert security["readOnlyRootFilesystem"]
    assert not (security["privileged"] or security["allowPrivilegeEscalation"] or pod["hostPID"])
    assert pod["hostNetwork"] and pod["tolerations"] == [{"operator": "Exists"}]
    assert pod["priorityClassName"] == "system-node-critical"
    assert host_paths(pod) == {
        "/var/run/nri": False,
        "/run/containerd": False,
        "/run/k3s/containerd": False,
        "/run/crio": False,
        "/run/dbus": False,
        "/run/nri-topology": True,
        "/sys": False,
        "/sys/fs/cgroup": True,
        "/var/lib/kubelet/pod-resources": False,
        "/var/lib/kubelet/device-plugins": False,
        "/etc/kubernetes/kubelet": False,
        "/run/k0s": False,
    }
    assert parse_config(objects["ConfigMap", "nri-topology"]["data"]["config.yaml"]) == Config()


@pytest.mark.parametrize("name", ["nri-topology", "nri-topology-reset"])
def test_naming_the_driver_takes_away_what_only_the_other_needs(name):
    def facts(driver):
        pod = pod_of(render(kubelet={"cgroupDriver": driver}, config=PLATFORM), name)
        capabilities = pod.get("initContainers", pod["containers"])[0]["securityContext"]["capabilities"]
        return "/run/dbus" in host_paths(pod), host_paths(pod)["/sys/fs/cgroup"], capabilities.get("add")

    assert facts("systemd") == (True, False, None)
    assert facts("cgroupfs") == (False, True, ["DAC_OVERRIDE"])


@pytest.mark.parametrize("values", [EVERYTHING, {"runtime": {"criSocket": "/run/k3s/containerd/a.sock"}}])
def test_the_command_takes_the_charts_arguments(values):
    commands = typer.main.get_command(app).commands
    daemonsets = {name: each for (kind, name), each in render(**values).items() if kind == "DaemonSet"}
    for daemonset in daemonsets.values():
        pod = daemonset["spec"]["template"]["spec"]
        container = pod.get("initContainers", pod["containers"])[0]
        name, *flags = container["args"]
        ours = {each["name"] for each in container.get("env", []) if each["name"].startswith("NRI_")}
        assert ours - {"NRI_TOPOLOGY_NAMESPACE"} <= {parameter.envvar for parameter in commands[name].params}
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {flag.partition("=")[0] for flag in flags} <= known


def test_every_option_at_once():
    objects = render(**EVERYTHING)
    config = parse_config(objects["ConfigMap", "nri-topology"]["data"]["config.yaml"])
    assert config.platform.pods and config.reserved_cpus == "0-1"
    assert {"/data/kubelet/pod-resources", "/etc/kubelet.yaml"} <= host_paths(pod_of(objects)).keys()
    assert objects["ServiceMonitor", "nri-topology"]["metadata"]["labels"]["release"] == "prometheus"
    assert objects["ServiceMonitor", "nri-topology"]["spec"]["endpoints"][0]["honorLabels"]
    assert objects["PrometheusRule", "nri-topology"]["spec"]["groups"]
    assert json.loads(objects["ConfigMap", "nri-topology-dashboard"]["data"]["nri-topology.json"])["panels"]

    scraped = objects["Service", "nri-topology"]["spec"]["selector"].items()
    for name, system in (("nri-topology", "linux"), ("nri-topology-windows", "windows")):
        spec = objects["DaemonSet", name]["spec"]
        assert spec["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0
        assert scraped <= spec["template"]["metadata"]["labels"].items()
        assert "--listen=0.0.0.0:9847" in pod_of(objects, name)["containers"][0]["args"]
        assert pod_of(objects, name)["nodeSelector"]["kubernetes.io/os"] == system
    assert pod_of(objects, "nri-topology-windows")["securityContext"]["windowsOptions"]["hostProcess"]
    assert pod_of(objects, "nri-topology-reset")["nodeSelector"] == pod_of(objects)["nodeSelector"]


def test_a_new_config_restarts_nothing():
    daemonset = "DaemonSet", "nri-topology"
    assert render(config={"dryRun": True})[daemonset] == render()[daemonset]


def test_reset_runs_only_after_an_uninstall_and_has_a_deadline():
    objects = render()
    for (_, name), each in objects.items():
        hook = each["metadata"].get("annotations", {}).get("helm.sh/hook")
        assert hook == ("post-delete" if "reset" in name else None)
    assert (
        objects["Job", "nri-topology-reset-wait"]["spec"]["activeDeadlineSeconds"] < 300
    )  # helm's own timeout


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"config": {"reservedCpu": "0"}}, "reservedCpu"),
        ({"config": {"alignment": "strict"}}, "alignment"),
        ({"kubelet": {"rootDir": "kubelet"}}, "rootDir"),
        ({"dryRun": True}, "dryRun"),
        ({"runtime": {"updateSocket": "crio.sock"}}, "updateSocket"),
        ({"pools": {"edge": {}}}, "poolLabel"),
        ({"poolLabel": "kind", "pools": {"edge": {"config": {"reservedCpu": "0"}}}}, "reservedCpu"),
        ({"poolLabel": "kind", "pools": {"edge": {"nodeSelector": {}}}}, "nodeSelector"),
        ({"poolLabel": "kind", "pools": {"no label": {}}}, "no label"),
        ({"scheduler": {"evictAfter": "soon"}}, "evictAfter"),
    ],
)
def test_a_slip_in_the_values_is_refused_by_name(values, named):
    done = helm_template(values)
    assert done.returncode != 0 and named in done.stderr


@pytest.mark.parametrize(
    ("socket", "mounted", "seen_at"),
    [("", set(), None), ("/run/k0s/containerd.sock", {"/run/k0s"}, "/run/cri/containerd.sock")],
)
def test_the_cri_socket_can_be_named_or_left_out(socket, mounted, seen_at):
    pod = pod_of(render(runtime={"updateSocket": socket}))
    assert {path for path in host_paths(pod) if path.startswith("/run/")} == mounted | {
        "/run/k0s/kubelet",
        "/run/dbus",
        "/run/nri-topology",
    }
    env = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert env.get("NRI_TOPOLOGY_UPDATE_SOCKET") == seen_at


@pytest.mark.parametrize(("allowed", "verbs"), [(True, [["list", "watch"]]), (False, [])])
def test_access_to_pods_can_be_left_out(allowed, verbs):
    rules = render(readPods=allowed)["ClusterRole", "nri-topology"]["rules"]
    assert [rule["verbs"] for rule in rules if "pods" in rule["resources"]] == verbs


def test_other_tools_configs_are_seen_at_their_own_paths():
    pod = pod_of(render(hostConfigs=["/etc/rancher/k3s/config.yaml", "/etc/crio/"]))
    assert [each["hostPath"] for each in pod["volumes"][-2:]] == [
        {"path": "/etc/rancher/k3s/config.yaml", "type": "File"},
        {"path": "/etc/crio", "type": "DirectoryOrCreate"},
    ]
    mounts = [(each["mountPath"], each["readOnly"]) for each in pod["containers"][0]["volumeMounts"][-2:]]
    assert mounts == [("/host/etc/rancher/k3s/config.yaml", True), ("/host/etc/crio", True)]


@pytest.mark.parametrize("values", [{}, {"scheduler": {"enabled": True}}])
def test_an_upgrade_that_reuses_the_first_charts_values_gets_the_later_defaults(tmp_path, values):
    chart = shutil.copytree(generate.CHART, tmp_path / "chart")
    first = yaml.safe_load((chart / "values.yaml").read_text())
    del first["runtime"]["updateSocket"], first["kubelet"]["configDirs"]
    for key in set(generate.LATER_VALUES) - {"runtime", "kubelet"}:
        del first[key]
    (chart / "values.yaml").write_text(yaml.safe_dump(first))
    assert render(chart=chart, **values) == render(**values)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_access_for_quiet_cpus_is_granted_only_on_request(enabled):
    objects = render(quiet={"enabled": enabled}, kubelet={"cgroupDriver": "systemd"})
    [plugin] = objects["DaemonSet", "nri-topology"]["spec"]["template"]["spec"]["containers"]
    writable = {each["mountPath"] for each in plugin["volumeMounts"] if not each.get("readOnly")}
    more = {"/host/proc/irq", "/host/sys/devices/system/cpu", "/host/sys/fs/cgroup"}
    more.add("/host/sys/devices/virtual/workqueue")
    assert writable == {"/host/run/nri-topology"} | (more if enabled else set())
    context = plugin["securityContext"]
    assert (context["privileged"], context["capabilities"].get("add", [])) == (False, ["SYS_ADMIN"] * enabled)


@pytest.mark.parametrize("kubelet", [{}, {"configFile": "/etc/kubernetes/kubelet/config.json"}])
def test_no_mount_can_go_stale_or_stop_the_pod(kubelet):
    volumes = [each["hostPath"] for each in pod_of(render(kubelet=kubelet))["volumes"] if "hostPath" in each]
    assert {each["path"] for each in volumes if each["type"] != "DirectoryOrCreate"} == {
        "/sys",
        "/sys/fs/cgroup",
    }


def test_config_directories_can_be_left_out_and_are_never_mounted_twice():
    assert "/etc/kubernetes/kubelet" not in host_paths(pod_of(render(kubelet={"configDirs": []})))
    assert pod_of(render(hostConfigs=["/etc/kubernetes/kubelet/", "/run/k0s/a.yaml"])) == pod_of(render())


def test_of_kubelets_pages_only_configz_may_be_read():
    roles = (each for each in render(scheduler={"enabled": True}).values() if "rules" in each)
    rules = [rule for role in roles for rule in role["rules"]]
    pages = {
        (name, *rule["verbs"]) for rule in rules for name in rule["resources"] if name.startswith("nodes/")
    }
    assert pages == {("nodes/configz", "get")}


@pytest.mark.parametrize(
    "runtime", [{}, {"updateSocket": "/run/a/cri.sock"}, {"criSocket": "/run/a/cri.sock"}]
)
def test_reset_reaches_the_runtime_as_the_plugin_does(runtime):
    objects = render(runtime=runtime)
    plugin, reset = pod_of(objects), pod_of(objects, "nri-topology-reset")
    assert host_paths(reset) == host_paths(plugin)
    env = reset["initContainers"][0]["env"]
    assert len(env) > 1 and env == plugin["containers"][0]["env"][: len(env)]


def test_the_reset_pod_waits_until_the_release_is_gone(tmp_path):
    objects = render()
    pod = pod_of(objects, "nri-topology-reset")
    assert pod["volumes"][0] == {"name": "release", "configMap": {"name": "nri-topology", "optional": True}}
    [key] = objects["ConfigMap", "nri-topology"]["data"]
    (tmp_path / key).touch()
    for name, script in {
        "nri-topology": 'echo "$@"',
        "sleep": f"echo uninstalled; rm {tmp_path / key}",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    [container] = pod["initContainers"]
    command = [word.replace("/release", str(tmp_path)) for word in container["command"] + container["args"]]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    said = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert said.splitlines()[1:] == ["uninstalled", " ".join(container["args"])]


def test_no_annotation_of_the_charts_pods_is_taken_for_a_setting():
    objects = render(scheduler={"enabled": True}, windows={"enabled": True})
    pods = [each["spec"]["template"] for each in objects.values() if "template" in each.get("spec", {})]
    annotations = {key: "x" for pod in pods for key in pod["metadata"].get("annotations", {})}
    assert annotations and not concerning_us(annotations | {"topology.nri.io/config": "of the 0.1 chart"})


@pytest.mark.parametrize("enabled", [False, True])
def test_the_nodes_cpu_counters_are_mounted_only_for_locality(enabled):
    [plugin] = pod_of(render(config={"locality": {"enabled": enabled}}))["containers"]
    mounts = [each for each in plugin["volumeMounts"] if each["mountPath"] == "/host/proc/stat"]
    assert [each["readOnly"] for each in mounts] == [True] * enabled
