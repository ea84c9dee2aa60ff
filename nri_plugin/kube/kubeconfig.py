"""Finds a user's cluster as kubectl does. The daemon never does so: it must not follow a user's context."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightkube import KubeConfig, SingleConfig
from lightkube.config.models import User

from nri_plugin.support.text import BadInput, quote, suggest

_SECTIONS = {"clusters": "cluster", "contexts": "context", "users": "user"}
_FILES = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class UserConfig(NamedTuple):
    """One context, and the proxy that its cluster names, if any."""

    config: SingleConfig
    proxy: str | None = None


def find_user_config(file: Path | None, context: str | None) -> UserConfig:
    """Raises BadInput."""
    listed = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    paths = [file] if file else [Path(each) for each in listed.split(os.pathsep) if each]
    present = [path for path in paths if path.expanduser().exists()]
    try:
        if present:
            return _choose([_read(path.expanduser()) for path in present], context)
        if file or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise BadInput(
                f"there is no kubeconfig at {file or listed}: set KUBECONFIG, or give --kubeconfig"
            )
        return _choose_own(KubeConfig.from_service_account(), None)
    except BadInput:
        raise
    except Exception as error:  # whatever YAML or a strange shape raises
        where = ", ".join(map(str, present)) or "of this pod"
        raise BadInput(f"the kubeconfig {where} cannot be read: {type(error).__name__}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    """With the files that it names made absolute, as each is relative to its own kubeconfig."""
    document: dict[str, Any] = yaml.safe_load(path.read_bytes()) or {}
    for section, key in _SECTIONS.items():
        for entry in document.get(section) or ():
            fields = entry[key] = entry.get(key) or {}
            fields.update(
                {name: str(path.absolute().parent / fields[name]) for name in _FILES if fields.get(name)}
            )
    return document


def _choose(documents: list[dict[str, Any]], context: str | None) -> UserConfig:
    """Where several files have the same name or a current context, the first one's counts."""
    merged = {
        section: {entry["name"]: entry for each in reversed(documents) for entry in each.get(section) or ()}
        for section in _SECTIONS
    }
    context = context or next(filter(None, (each.get("current-context") for each in documents)), None)
    if not context:
        raise BadInput("the kubeconfig has no current context: give --context")
    if context not in merged["contexts"]:
        raise BadInput(
            f"the kubeconfig has no context {quote(context)}: {suggest(context, merged['contexts'])}"
        )
    chosen = merged["contexts"][context]
    cluster, user = (
        merged["clusters"][chosen["context"]["cluster"]],
        merged["users"].get(chosen["context"].get("user")),
    )
    config = KubeConfig.from_dict(
        {"clusters": [cluster], "contexts": [chosen], "users": [user] if user else []}
    )
    return _choose_own(config, context)._replace(proxy=cluster["cluster"].get("proxy-url"))


def _choose_own(config: KubeConfig, context: str | None) -> UserConfig:
    found = config.get(context)
    assert found
    return UserConfig(found._replace(user=found.user or User()))
