import json
import shutil
import subprocess

import pytest
import typer
import yaml

from deploy import generate
from nri_plugin import __version__
from nri_plugin.cli.main import app
from nri_plugin.policy.config import Config, parse_config

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")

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


def helm_template(values):
    command = ["helm", "template", "any", generate.CHART, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(**values):
    done = helm_template(values)
    assert done.returncode == 0, done.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each
    }


def pod_of(objects, name="nri-topology"):
    return objects["DaemonSet", name]["spec"]["template"]["spec"]


def host_paths(pod):
    """The host's path -> whether the pod's first container may write there."""
    mounts = {
        mount["name"]: mount for mount in pod.get("initContainers", pod["containers"])[0]["volumeMounts"]
    }
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
    return {
        volume["hostPath"]["path"]: not mounts[volume["name"]].get("readOnly")
        for volume in pod["volumes"]
        if "hostPath" in volume
    }


def test_the_values_schema_is_up_to_date():
    written = (generate.CHART / "values.schema.json").read_text()
    assert written == generate.values_schema(), "run `make manifests`"


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((generate.CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@needs_helm
def test_the_plain_manifests_equal_the_charts_output():
    def objects(text):
        return sorted(yaml.safe_load_all(text), key=lambda each: each["kind"])

    for path, text in generate.manifests().items():
        assert objects(path.read_text()) == objects(text), "run `make manifests`"


@needs_helm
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
        "/var/lib/kubelet/cpu_manager_state": False,
    }
    assert parse_config(objects["ConfigMap", "nri-topology"]["data"]["config.yaml"]) == Config()


@needs_helm
@pytest.mark.parametrize("name", ["nri-topology", "nri-topology-reset"])
def test_naming_the_driver_takes_away_what_only_the_other_needs(name):
    def facts(driver):
        pod = pod_of(render(kubelet={"cgroupDriver": driver}, config=PLATFORM), name)
        capabilities = pod.get("initContainers", pod["containers"])[0]["securityContext"]["capabilities"]
        return "/run/dbus" in host_paths(pod), host_paths(pod)["/sys/fs/cgroup"], capabilities.get("add")

    assert facts("systemd") == (True, False, None)
    assert facts("cgroupfs") == (False, True, ["DAC_OVERRIDE"])


@needs_helm
@pytest.mark.parametrize("values", [EVERYTHING, {"runtime": {"criSocket": "/run/k3s/containerd/a.sock"}}])
def test_the_command_takes_the_charts_arguments(values):
    commands = typer.main.get_command(app).commands
    daemonsets = {name: each for (kind, name), each in render(**values).items() if kind == "DaemonSet"}
    for daemonset in daemonsets.values():
        pod = daemonset["spec"]["template"]["spec"]
        container = pod.get("initContainers", pod["containers"])[0]
        name, *flags = container["args"]
        ours = {each["name"] for each in container.get("env", []) if each["name"].startswith("NRI_")}
        assert ours <= {parameter.envvar for parameter in commands[name].params}
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {flag.partition("=")[0] for flag in flags} <= known


@needs_helm
def test_every_option_at_once():
    objects = render(**EVERYTHING)
    config = parse_config(objects["ConfigMap", "nri-topology"]["data"]["config.yaml"])
    assert config.platform.pods and config.reserved_cpus == "0-1"
    assert {"/data/kubelet/pod-resources", "/etc/kubelet.yaml"} <= host_paths(pod_of(objects)).keys()
    assert objects["ServiceMonitor", "nri-topology"]["metadata"]["labels"]["release"] == "prometheus"
    assert objects["PrometheusRule", "nri-topology"]["spec"]["groups"]
    assert json.loads(objects["ConfigMap", "nri-topology-dashboard"]["data"]["nri-topology.json"])["panels"]

    scraped = objects["Service", "nri-topology"]["spec"]["selector"].items()
    for name, os in (("nri-topology", "linux"), ("nri-topology-windows", "windows")):
        spec = objects["DaemonSet", name]["spec"]
        assert spec["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0
        assert scraped <= spec["template"]["metadata"]["labels"].items()
        assert "--listen=0.0.0.0:9847" in pod_of(objects, name)["containers"][0]["args"]
        assert pod_of(objects, name)["nodeSelector"]["kubernetes.io/os"] == os
    assert pod_of(objects, "nri-topology-windows")["securityContext"]["windowsOptions"]["hostProcess"]
    assert pod_of(objects, "nri-topology-reset")["nodeSelector"] == pod_of(objects)["nodeSelector"]


@needs_helm
def test_a_new_config_restarts_nothing():
    daemonset = "DaemonSet", "nri-topology"
    assert render(config={"dryRun": True})[daemonset] == render()[daemonset]


@needs_helm
def test_reset_runs_only_after_an_uninstall_and_has_a_deadline():
    objects = render()
    for (_, name), each in objects.items():
        hook = each["metadata"].get("annotations", {}).get("helm.sh/hook")
        assert hook == ("post-delete" if "reset" in name else None)
    assert (
        objects["Job", "nri-topology-reset-wait"]["spec"]["activeDeadlineSeconds"] < 300
    )  # helm's own timeout


@needs_helm
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"config": {"reservedCpu": "0"}}, "reservedCpu"),
        ({"config": {"alignment": "strict"}}, "alignment"),
        ({"kubelet": {"rootDir": "kubelet"}}, "rootDir"),
        ({"dryRun": True}, "dryRun"),
    ],
)
def test_a_slip_in_the_values_is_refused_by_name(values, named):
    done = helm_template(values)
    assert done.returncode != 0 and named in done.stderr
