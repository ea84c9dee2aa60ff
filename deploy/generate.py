"""Writes the files that follow from others: the chart's values schema and the plain manifests. Needs helm."""

import json
import re
import subprocess
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from nri_plugin.policy.config import Config

DEPLOY = Path(__file__).parent
CHART = DEPLOY / "helm/nri-topology"
HEADER = "# Made from the Helm chart by `make manifests`.\n"

AbsolutePath = Annotated[str, Meta(pattern="^/.+")]
OptionalPath = Annotated[str, Meta(pattern="^(/.+)?$")]
Labels = dict[str, str]
PassedOn = dict[str, Any]  # Kubernetes checks these itself


class _Section(Struct, rename="camel", forbid_unknown_fields=True):
    pass


class Image(_Section):
    repository: Annotated[str, Meta(min_length=1)]
    tag: str | int
    pull_policy: Literal["Always", "IfNotPresent", "Never"]


class Kubelet(_Section):
    root_dir: AbsolutePath
    config_file: OptionalPath
    cgroup_driver: Literal["auto", "systemd", "cgroupfs"]


class Runtime(_Section):
    nri_socket: AbsolutePath
    cri_socket: OptionalPath
    update_socket: Annotated[str, Meta(pattern="^(auto|/.+)?$")] = "auto"


class Log(_Section):
    format: Literal["text", "json"]
    level: Literal["debug", "info", "warning", "error"]


class Option(_Section):
    enabled: bool
    labels: Labels = {}


class ServiceMonitor(Option):
    interval: Annotated[str, Meta(pattern="^([0-9]+(ms|s|m|h))+$")] = "30s"


class Metrics(_Section):
    port: Annotated[int, Meta(ge=1, le=65_535)]
    expose: bool
    service_monitor: ServiceMonitor
    alerts: Option
    dashboard: Option


class Reset(_Section):
    enabled: bool
    timeout_seconds: Annotated[int, Meta(ge=1)]


class Windows(_Section):
    enabled: bool
    image: Image
    cri_endpoint: str
    node_selector: Labels


class Values(_Section):
    """The values of the nri-topology chart."""

    config: Config
    image: Image
    image_pull_secrets: list[PassedOn]
    kubelet: Kubelet
    runtime: Runtime
    log: Log
    metrics: Metrics
    node_selector: Labels
    tolerations: list[PassedOn]
    priority_class_name: str
    max_unavailable: Annotated[int, Meta(ge=1)] | Annotated[str, Meta(pattern="^[1-9][0-9]*%$")]
    reset: Reset
    windows: Windows
    host_pid: bool = msgspec.field(name="hostPID")
    # Helm drops a key that is set to null, so these may be absent.
    resources: PassedOn = {}
    affinity: PassedOn = {}
    pod_annotations: Labels = {}
    env: dict[str, str | int] = {}
    app_armor_profile: PassedOn = {}
    se_linux_options: PassedOn = {}
    # `helm upgrade --reuse-values` leaves out the values that an earlier chart did not have.
    read_pods: bool = True
    global_: PassedOn = msgspec.field(name="global", default={})  # given to every subchart


def values_schema() -> str:
    return json.dumps(msgspec.json.schema(Values), indent=2) + "\n"


def _render(*options: str) -> str:
    command = ["helm", "template", "nri-topology", str(CHART), "--namespace=kube-system", *options]
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    text = re.sub(r"(?m)^(# Source: .*|  annotations:(\n    helm\.sh/.*)+|)\n", "", text)
    return HEADER + text.removeprefix("---\n")


def manifests() -> dict[Path, str]:
    return {
        DEPLOY / "manifests/nri-topology.yaml": _render("--no-hooks"),
        DEPLOY / "reset.yaml": _render("--show-only=templates/reset.yaml"),
    }


if __name__ == "__main__":
    (CHART / "values.schema.json").write_text(values_schema())
    for path, text in manifests().items():
        path.write_text(text)
