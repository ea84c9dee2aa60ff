"""The Helm chart, rendered."""

import json
import shutil
import subprocess

import pytest
import yaml

from deploy.generate import CHART, KUBERNETES

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def helm_template(values, *flags, chart=CHART):
    if not shutil.which("helm"):
        pytest.skip("needs helm")
    command = ["helm", "template", "any", chart, "--values=-", f"--kube-version={KUBERNETES}", *flags]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(*flags, chart=CHART, **values):
    done = helm_template(values, *flags, chart=chart)
    assert done.returncode == 0, done.stderr
    objects = [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert len(by_name) == len(objects)
    return by_name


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
