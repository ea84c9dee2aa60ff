"""`status` and `explain`: the commands that ask the running daemon, or read what it has published."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from nri_plugin.cli.options import (
    ROOT,
    AdminSocket,
    ContextName,
    HostRoot,
    KubeconfigFile,
    Namespace,
    Output,
    OutputFormat,
    on_a_laptop,
)
from nri_plugin.cli.pods import pods
from nri_plugin.cli.render.terminal import console, print_json, wrap
from nri_plugin.formats.status import ContainerView, snapshot_document
from nri_plugin.model.outputs import Class
from nri_plugin.report.admin_client import ask_explain, ask_status
from nri_plugin.report.admin_server import default_admin_socket
from nri_plugin.support.text import BadInput, quote, suggest

if TYPE_CHECKING:
    from nri_plugin.host.cgroup.verify import Check


def status(
    command: typer.Context,
    admin_socket: AdminSocket = None,
    host_root: HostRoot = ROOT,
    output: OutputFormat = Output.TEXT,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare with the kernel's view; exit 1 if they differ.")
    ] = False,
    node_name: Annotated[
        str | None, typer.Option("--node", metavar="NAME", help="Show that node, through the API server.")
    ] = None,
    namespace: Namespace = "",
    kubeconfig: KubeconfigFile = None,
    context: ContextName = None,
) -> None:
    """Show where every container is now. Where no daemon runs, list those that the cluster has placed."""
    if node_name is None and not verify and on_a_laptop(command):
        pods(namespace, not namespace, False, output, kubeconfig, context)
        return
    if verify and sys.platform != "linux":
        raise BadInput(
            "--verify needs Linux's cgroups; on Windows the daemon reads back each affinity itself"
        )
    if node_name is None:
        node = asyncio.run(ask_status(admin_socket or default_admin_socket(host_root)))
    elif verify:
        raise BadInput("--verify reads the kernel, so it runs on the node itself and not with --node")
    else:
        from nri_plugin.cli.cluster import Access
        from nri_plugin.cli.remote_status import status_of

        node = Access(kubeconfig, context).read(lambda reader: status_of(reader, node_name.strip().lower()))
    everyone = replace(node, containers=tuple(sorted(node.containers, key=_listing_order)))
    node = replace(node, containers=tuple(v for v in everyone.containers if namespace in ("", v.namespace)))
    checks = []
    if verify:
        from nri_plugin.daemon.reload import Sources
        from nri_plugin.host.cgroup.verify import verify as check_all

        checks = check_all(everyone.containers, host_root, Sources(None, host_root).kubelet().runtime_cpus)
    if output is Output.JSON:
        print_json(snapshot_document(node) | ({"checks": checks} if verify else {}))
    else:
        from nri_plugin.cli.render.node import draw

        out = console()
        out.print(draw(everyone, out.width, namespace=namespace))
        if verify:
            out.print("", *(wrap(line, out.width) for line in _describe_checks(checks)), sep="\n")
    if any(check.outcome == "mismatch" for check in checks):
        raise typer.Exit(1)


def explain(
    command: typer.Context,
    pod: Annotated[str, typer.Argument(metavar="[NAMESPACE/]POD")],
    namespace: Namespace = "",
    admin_socket: AdminSocket = None,
    host_root: HostRoot = ROOT,
    output: OutputFormat = Output.TEXT,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Find it on any node, through the API server.")
    ] = False,
    kubeconfig: KubeconfigFile = None,
    context: ContextName = None,
) -> None:
    """Say why a pod is where it is, or why it was refused."""
    namespace, name = _pod_name(pod, namespace)
    path = admin_socket or default_admin_socket(host_root)
    if cluster or on_a_laptop(command):
        from nri_plugin.cli.cluster import Access
        from nri_plugin.cli.remote_status import explain_pod

        explanations = Access(kubeconfig, context).read(lambda reader: explain_pod(reader, namespace, name))
    else:
        explanations = asyncio.run(ask_explain(path, namespace or "default", name))
    if not explanations:
        known = sorted({f"{view.namespace}/{view.pod}" for view in asyncio.run(ask_status(path)).containers})
        hint = f": {suggest(pod, known)}" if 0 < len(known) <= 20 else "; `status` lists those that it has"
        raise BadInput(f"this node has no container of the pod {quote(pod)}{hint}")
    if output is Output.JSON:
        print_json(explanations)
        return
    from nri_plugin.cli.render.node import draw_explanations

    out = console()
    out.print(draw_explanations(explanations, out.width))


def _pod_name(text: str, namespace: str) -> tuple[str, str]:
    """Return the namespace, which may be empty, and the name. With -n, kubectl's pod/NAME is taken too."""
    before, _, name = text.strip().rpartition("/")
    if not name or "/" in before or len(text) > 512 or not text.isprintable():
        raise BadInput(f"{quote(text)} is not a pod's name: write NAMESPACE/POD")
    if namespace and before not in ("", namespace, "pod", "pods", "po"):
        raise BadInput(f"{quote(text)} is not in the namespace {quote(namespace)}: name only one")
    return namespace or before, name


def _listing_order(view: ContainerView) -> tuple[int, int, str]:
    """Sort by class, and pinned containers as they lie on the map."""
    return list(Class).index(view.class_), view.exclusive_cpus.first if view.class_.pinned else 0, view.name


def _describe_checks(checks: "list[Check]") -> Iterator[str]:
    outcomes = Counter(check.outcome.value for check in checks)
    if checks and outcomes["unseen"] == len(checks):
        yield (
            "Nothing was verified: no container's processes or cgroup can be seen from here. Run this on "
            "the node, or in a pod with hostPID or with the node's sys/fs/cgroup under --host-root."
        )
        return
    for check in checks:
        if check.outcome != "match":
            yield f"{check.outcome.upper()} {check.name}: {check.text}"
    if checks and not any(check.processes for check in checks):
        yield (
            "No container's processes can be seen from here, as in a pod without hostPID, so only "
            "their cgroups under --host-root were compared."
        )
    yield (
        f"Against the kernel: {outcomes['match']} match, {outcomes['mismatch']} differ, "
        f"{outcomes['unseen']} cannot be seen."
    )
