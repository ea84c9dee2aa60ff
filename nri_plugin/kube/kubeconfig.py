"""Reads kubeconfigs by kubectl's rules, for the daemon, the extender and the commands alike."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from nri_plugin.formats.kinds import Object
from nri_plugin.kube.proxy import proxy_from_environment
from nri_plugin.support.text import BadInput, quote, suggest

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_SECTIONS = ("cluster", "context", "user")
_FILES = ("certificate-authority", "client-certificate", "client-key", "tokenFile")

T = TypeVar("T")


class Cluster(Struct, rename="kebab", omit_defaults=True):
    """An API server, and how to reach and verify it."""

    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Object] = []

    def __post_init__(self) -> None:
        if self.insecure_skip_tls_verify and (self.certificate_authority or self.certificate_authority_data):
            raise ValueError("a certificate authority cannot go with insecure-skip-tls-verify")
        if "://" not in self.server:
            self.server = f"https://{self.server}"


class ExecPlugin(Struct, rename="camel"):
    """A program that prints credentials."""

    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    command: str
    args: list[str] = []
    env: list[dict[str, str]] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] = ""


class User(Struct, rename="kebab"):
    """Credentials, and the identity to impersonate with them."""

    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: ExecPlugin | None = None
    auth_provider: Object = {}
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}

    def __post_init__(self) -> None:
        if (self.as_uid or self.as_groups or self.as_user_extra) and not self.as_user:
            raise ValueError("as-uid, as-groups and as-user-extra need `as`")
        if self.auth_provider and not self.token:
            self.token = (self.auth_provider.get("config") or {}).get("id-token", "")
            if not self.token:
                raise ValueError("its auth-provider has no id-token: run kubectl once, or use an exec plugin")


class KubeContext(Struct):
    """A cluster, and who we are there."""

    cluster: Cluster
    user: User
    namespace: str = "default"
    environment_proxy: str = ""  # for a cluster with no proxy-url


def service_context() -> KubeContext:
    """Return KUBECONFIG's current context, or else the pod's own. Raises BadInput.

    A daemon must not follow its user's shell, so ~/.kube/config and proxy variables are ignored.
    """
    listed = _listed_files()
    return _merged_context(listed, None) if listed else _pod_context()


def user_context(file: Path | None, name: str | None) -> KubeContext:
    """Return the context that kubectl would use with this --kubeconfig and --context. Raises BadInput."""
    paths = [file.expanduser()] if file else _usual_files()
    in_pod = os.environ.get("KUBERNETES_SERVICE_HOST") and not (file or name or any(map(Path.exists, paths)))
    context = _pod_context() if in_pod else _merged_context(paths, name)
    context.environment_proxy = proxy_from_environment(context.cluster.server)
    return context


def has_kubeconfig() -> bool:
    """Return whether kubectl would find a kubeconfig file without being told of one."""
    return any(map(os.path.exists, _usual_files()))


def _usual_files() -> list[Path]:
    return _listed_files() or [Path.home() / ".kube/config"]


def _listed_files() -> list[Path]:
    return [Path(each).expanduser() for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]


def _pod_context() -> KubeContext:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    context = KubeContext(
        Cluster(server, str(SERVICE_ACCOUNT / "ca.crt")), User(token_file=str(SERVICE_ACCOUNT / "token"))
    )
    with suppress(OSError):
        context.namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
    return context


def _merged_context(paths: Sequence[Path], name: str | None) -> KubeContext:
    """Missing files are skipped. The first file to have a name, or a current context, wins."""
    present = [path for path in paths if path.exists()]
    if not present:
        listed = os.pathsep.join(map(str, paths))
        raise BadInput(f"there is no kubeconfig at {listed}: name one in KUBECONFIG")
    entries: dict[str, dict[str, Object]] = {section: {} for section in _SECTIONS}
    for path in present:
        try:
            document = _load(path.read_bytes())
            name = name or document.get("current-context")
            for section in _SECTIONS:
                for entry in document.get(f"{section}s") or ():
                    fields = _resolved(entry.get(section) or {}, path.absolute().parent)
                    entries[section].setdefault(str(entry["name"]), fields)
        except (OSError, ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
            raise BadInput(f"the kubeconfig {path} cannot be read: {type(error).__name__}: {error}") from None
    if not name:
        raise BadInput("the kubeconfig has no current context: give --context")

    def find(section: str, wanted: object, shape: type[T]) -> T:
        known, key = entries[section], str(wanted)
        if key not in known:
            raise BadInput(f"the kubeconfig has no {section} {quote(key)}: {suggest(key, known)}")
        try:
            return msgspec.convert(known[key], shape)
        except msgspec.ValidationError as error:
            raise BadInput(f"the kubeconfig's {section} {quote(key)} cannot be used: {error}") from None

    context = find("context", name, dict[str, Any])
    return KubeContext(
        find("cluster", context.get("cluster", ""), Cluster),
        find("user", context["user"], User) if str(context.get("user")) in entries["user"] else User(),
        str(context.get("namespace") or "default"),
    )


def _load(text: bytes) -> Any:
    with suppress(msgspec.DecodeError):  # PyYAML rejects JSON that is indented with tabs
        return msgspec.json.decode(text) or {}
    try:
        return yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"it is not YAML{f' at line {mark.line + 1}' if mark else ''}") from None


def _resolved(fields: Object, folder: Path) -> Object:
    """Drop the null fields, and resolve paths against the folder of the file that names them."""
    fields = {key: value for key, value in fields.items() if value is not None}
    fields |= {key: str(folder / fields[key]) for key in _FILES if fields.get(key)}
    if "exec" in fields:
        plugin = fields["exec"] = _resolved(fields["exec"], folder)
        if {os.sep, "/"} & set(plugin.get("command", "")):  # a bare name is looked up in PATH
            plugin["command"] = str(folder / plugin["command"])
    return fields
