"""Writes the files that follow from others: some of the chart's, and the plain manifests. Needs helm."""

import json
import re
import subprocess
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import UNSET, Meta, Struct, UnsetType

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Config, Exclusive
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.policy.allocator.read import KEYS, read_request
from nri_plugin.policy.allocator.settings import judge_value
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.request.terms import WrittenTerm
from nri_plugin.policy.rules import RULES
from nri_plugin.policy.rules.base import Rule

DEPLOY = Path(__file__).parent
CHART = DEPLOY / "helm/nri-topology"
HEADER = "# Made from the Helm chart by `make manifests`.\n"

# `helm upgrade --reuse-values` leaves out the values that the first chart did not have, so the schema
# requires none of these, and the chart fills them in.
LATER_VALUES = (
    *("kubelet", "runtime", "hostConfigs", "readPods", "quiet"),
    *("poolLabel", "pools", "scheduler", "admissionWarnings"),
)
KUBERNETES = "1.34.0"  # for the scheduler's image in the plain manifests

AbsolutePath = Annotated[str, Meta(pattern="^/.+")]
OptionalPath = Annotated[str, Meta(pattern="^(/.+)?$")]
LabelValue = Annotated[str, Meta(pattern="^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$")]
MaxUnavailable = Annotated[int, Meta(ge=1)] | Annotated[str, Meta(pattern="^[1-9][0-9]*%$")]
Labels = dict[str, str]
PassedOn = dict[str, Any]  # Kubernetes checks these itself

_CPU_RANGE = r"\s*([0-9]+\s*(-\s*[0-9]+\s*)?)?"
_CPULIST = f"^{_CPU_RANGE}(,{_CPU_RANGE})*$"


class _Section(Struct, rename="camel", forbid_unknown_fields=True):
    """A mapping of values, in which a misspelt key is an error."""


class Image(_Section):
    """A container image."""

    repository: Annotated[str, Meta(min_length=1)] = "localhost/nri-topology"
    tag: str | int = ""
    digest: Annotated[str, Meta(pattern="^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})?$")] = ""
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"


class Kubelet(_Section):
    """Where kubelet's files are, and how it makes cgroups."""

    root_dir: AbsolutePath = "/var/lib/kubelet"
    config_dirs: list[AbsolutePath] = []
    config_file: OptionalPath = ""
    cgroup_driver: Literal["auto", "systemd", "cgroupfs"] = "auto"


class Runtime(_Section):
    """The container runtime's sockets."""

    nri_socket: AbsolutePath = "/var/run/nri/nri.sock"
    cri_socket: OptionalPath = ""
    update_socket: Annotated[str, Meta(pattern="^(auto|/.+)?$")] = "auto"


class Log(_Section):
    """The plugin's log."""

    format: Literal["text", "json"]
    level: Literal["debug", "info", "warning", "error"]


class Option(_Section):
    """An object for the monitoring stack, with the labels by which that finds it."""

    enabled: bool
    labels: Labels = {}


class ServiceMonitor(Option):
    """The Prometheus Operator's scrape of every plugin."""

    interval: Annotated[str, Meta(pattern="^([0-9]+(ms|s|m|h))+$")] = "30s"


class Metrics(_Section):
    """Where metrics are served, and what consumes them."""

    port: Annotated[int, Meta(ge=1, le=65_535)]
    expose: bool
    service_monitor: ServiceMonitor
    alerts: Option
    dashboard: Option


class Reset(_Section):
    """What undoes the host settings after an uninstall."""

    enabled: bool
    timeout_seconds: Annotated[int, Meta(ge=1)]


class Windows(_Section):
    """The plugin on Windows nodes."""

    enabled: bool
    image: Image
    cri_endpoint: str
    node_selector: Labels


class Scheduler(_Section):
    """The stock kube-scheduler, with the extender beside it."""

    enabled: bool = False
    replicas: Annotated[int, Meta(ge=1)] = 2
    image: Image | UnsetType = UNSET
    route: Literal["requirements", "pinned", "none"] = "requirements"
    route_devices: tuple[Annotated[str, Meta(pattern="^[-a-z0-9.]+/[-A-Za-z0-9_.]+$")], ...] = ()
    evict_after: Annotated[str, Meta(pattern="^([1-9][0-9]*[smh])?$")] = ""
    bin_packing: bool = False
    weight: Annotated[int, Meta(ge=1, le=1000)] = 1
    feature_gates: dict[Annotated[str, Meta(pattern="^[A-Za-z0-9]+$")], bool] = {}
    profile: PassedOn = {}
    config: PassedOn = {}
    disruption_budget: bool = True
    env: dict[str, str | int] = {}
    resources: PassedOn = {}
    extender_resources: PassedOn = {}
    node_selector: Labels = {}
    tolerations: list[PassedOn] = []
    priority_class_name: str = ""


class Quiet(_Section):
    """The host access that `quiet` annotations need."""

    enabled: bool = False


class Pool(_Section, kw_only=True):
    """The values that may differ from one kind of node to the next."""

    config: Config | UnsetType = UNSET
    image: Image | UnsetType = UNSET
    max_unavailable: MaxUnavailable = 1
    kubelet: Kubelet | UnsetType = UNSET
    runtime: Runtime | UnsetType = UNSET
    host_configs: list[AbsolutePath] = []
    quiet: Quiet | UnsetType = UNSET
    resources: PassedOn = {}
    env: dict[str, str | int] = {}
    app_armor_profile: PassedOn = {}
    se_linux_options: PassedOn = {}


class Values(Pool, kw_only=True):
    """The values of the nri-topology chart."""

    config: Config
    kubelet: Kubelet
    runtime: Runtime
    image: Image
    image_pull_secrets: list[PassedOn]
    log: Log
    metrics: Metrics
    node_selector: Labels
    tolerations: list[PassedOn]
    priority_class_name: str
    max_unavailable: MaxUnavailable
    reset: Reset
    windows: Windows
    host_pid: bool = msgspec.field(name="hostPID")
    # Helm drops a key that is set to null, so these may be absent.
    affinity: PassedOn = {}
    pod_annotations: Labels = {}
    pod_labels: Labels = {}
    admission_warnings: bool = True
    read_pods: bool = True
    pool_label: str = ""
    pools: dict[LabelValue, Pool] = {}
    scheduler: Scheduler | UnsetType = UNSET
    global_: PassedOn = msgspec.field(name="global", default={})  # given to every subchart


def values_schema() -> str:
    """Return the schema of the values, with the checks that the daemon makes in code."""
    schema = msgspec.json.schema(Values)
    schema["$defs"] |= msgspec.json.schema(WrittenTerm)["$defs"]
    cpus = {"type": ["string", "integer"], "pattern": _CPULIST, "minimum": 0}
    reserved = {"anyOf": [cpus, {"type": "array", "items": cpus}, {"type": "null"}]}
    schema["$defs"]["Config"]["properties"]["reservedCPUs"] = reserved
    schema["$defs"]["Config"]["properties"]["memoryHeadroom"]["pattern"] = r"^([0-9]{1,2}(\.[0-9]+)? *%|0)$"

    profile = schema["$defs"]["Profile"]
    profile["properties"]["forbidden"]["items"] = {"enum": list(KEYS)}
    schema["$defs"] |= {"Settings": _settings_schema(True), "UnprivilegedSettings": _settings_schema(False)}
    sections = "defaults", "forced"
    profile["properties"] |= {each: {"$ref": "#/$defs/Settings"} for each in sections}
    everywhere = {
        "properties": {"namespaces": {"contains": {"pattern": r"^[*?]*\*[*?]*$"}}},
        "not": {"properties": {"matchLabels": {"maxProperties": 0}, "matchExpressions": {"maxItems": 0}}},
    }
    profile["if"] = {
        "properties": {"namespaceLabels": {"maxProperties": 0}},
        "anyOf": [{"properties": {"namespaces": {"maxItems": 0}}}, everywhere],
    }
    profile["then"] = {"properties": {each: {"$ref": "#/$defs/UnprivilegedSettings"} for each in sections}}
    return json.dumps(schema, indent=2) + "\n"


def _settings_schema(privileged: bool) -> dict[str, Any]:
    by_key: dict[str, Any] = {}
    term: dict[str, Any] = {
        "$ref": "#/$defs/WrittenTerm",
        "anyOf": [{"required": ["matchLabels"]}, {"required": ["matchExpressions"]}],
        "properties": {} if privileged else {"namespaces": {"maxItems": 0}},
    }
    for rule in _keyed_rules():
        words = [word for word in rule.values if privileged or not judge_value(rule.key, word)[1]]
        value: dict[str, Any] = {"enum": words} if words else {"type": ["array", "string"], "items": term}
        if rule.takes_list:
            word = f"({'|'.join(words)})"
            value = {"type": ["array", "string"], "items": value, "pattern": f"^{word}(, *{word})*$"}
        by_key[rf"^{rule.key}(/pod|/container\..+)?$"] = value
    return {"type": "object", "patternProperties": by_key, "additionalProperties": False}


def _keyed_rules() -> list[Rule[Any]]:
    return list({rule.key: rule for rule in RULES if rule.key}.values())


def annotation_table() -> dict[str, Any]:
    """Return each key's words, and what the rules make of them. A key with no words takes terms."""

    def read(key: str, word: str, qos: QoS) -> Request:
        pod = Pod("", "", "kube-system", "", qos, annotations={key + OURS: word})
        return read_request(pod, "main", Resources(2000), Config(exclusive=Exclusive.ANNOTATED))

    def required(request: Request) -> bool:
        return request.insists or request.requires_place or bool(request.problems)

    table = {}
    for rule in _keyed_rules():
        words = list(map(str, rule.values))
        pinnable = {word: read(rule.key, word, QoS.GUARANTEED) for word in words}
        always = [word for word in words if required(read(rule.key, word, QoS.BURSTABLE))]
        table[rule.key] = {
            "words": words,
            "takesList": rule.takes_list,
            "required": always,
            "requiredIfPinned": [word for word in words if required(pinnable[word]) and word not in always],
            "asksToBePinned": [word for word in words if pinnable[word].mode is Mode.EXCLUSIVE],
        }
    return table


def chart_files() -> dict[Path, str]:
    """A template can read only what is inside the chart, and not its values.yaml."""
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    later = yaml.safe_dump({key: values[key] for key in LATER_VALUES})
    return {
        CHART / "values.schema.json": values_schema(),
        CHART / "files/later-values.yaml": f"# Made from values.yaml by `make manifests`.\n{later}",
        CHART / "files/annotations.yaml": "# Made from the rules by `make manifests`.\n"
        + yaml.safe_dump(annotation_table(), default_flow_style=None, width=110),
        CHART / "files/nodeplacements.yaml": (DEPLOY / "crds/nodeplacements.yaml").read_text(),
        CHART / "files/scheduler-config.yaml": (DEPLOY / "scheduler/config.yaml").read_text(),
    }


def _render(*options: str) -> str:
    command = ["helm", "template", "nri-topology", str(CHART), "--namespace=kube-system", *options]
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    text = re.sub(r"(?m)^(# Source: .*|  annotations:(\n    helm\.sh/.*)+|)\n", "", text)
    return HEADER + text.removeprefix("---\n")


def manifests() -> dict[Path, str]:
    scheduler = "--set=scheduler.enabled=true", f"--kube-version={KUBERNETES}"
    return {
        DEPLOY / "manifests/nri-topology.yaml": _render("--no-hooks"),
        DEPLOY / "reset.yaml": _render("--show-only=templates/reset.yaml"),
        DEPLOY / "publish.yaml": _render(*scheduler, "--show-only=templates/publish.yaml"),
        DEPLOY / "scheduler.yaml": _render(*scheduler, "--show-only=templates/scheduler*.yaml"),
    }


if __name__ == "__main__":
    for make in chart_files, manifests:
        for path, text in make().items():
            path.write_text(text)
