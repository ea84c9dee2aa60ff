"""Waits until `reset` has run on every node: SECONDS DAEMONSET...

That many seconds after it began, fails and names the nodes that are left.
"""

import json
import os
import ssl
import sys
import time
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PODS = "app.kubernetes.io/name=nri-topology,app.kubernetes.io/component in (reset,reset-pool)"


def get(api, resource):
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    url = f"{server}/{api}/namespaces/{(ACCOUNT / 'namespace').read_text()}/{resource}"
    request = Request(url, headers={"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}"})
    # Not the default context, which rejects cluster CAs that kubectl accepts.
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(ACCOUNT / "ca.crt")
    with build_opener(ProxyHandler({}), HTTPSHandler(context=trust)).open(request, timeout=10) as response:
        return json.load(response), parsedate_to_datetime(response.headers["Date"])


def is_installed():
    """`helm template` prints hooks too, so this Job may run while the release's ConfigMap exists."""
    try:
        config, _ = get("api/v1", "configmaps/nri-topology")
    except HTTPError as error:
        if error.code == 404:
            return False
        raise
    return "deletionTimestamp" not in config["metadata"]


def node_of(pod):
    """A DaemonSet's pod names its node in its affinity, even if it is never scheduled."""
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]


def what_is_left(statuses):
    left = sum(max(0, status["desiredNumberScheduled"] - status["numberReady"]) for status in statuses)
    if not all(status.get("observedGeneration") for status in statuses):
        return "the DaemonSet controller has not started the reset"
    if not left:
        return ""
    pods, _ = get("api/v1", f"pods?labelSelector={quote(PODS)}")
    nodes = sorted(node_of(pod) for pod in pods["items"] if pod["status"]["phase"] != "Running")
    return f"{left} still to reset ({', '.join(nodes)})"


began = time.monotonic()
while True:
    try:
        if is_installed():
            print("nri-topology is still installed, so no node is reset.")
            break
        answers = [get("apis/apps/v1", f"daemonsets/{name}") for name in sys.argv[2:]]
        reset, now = answers[0]
        # This pod may have been slow to start, and the Job's own deadline would delete it with its log.
        age = now - datetime.fromisoformat(reset["metadata"]["creationTimestamp"])
        began = time.monotonic() - age.total_seconds()
        problem = what_is_left([each["status"] for each, _ in answers])
    except OSError as error:
        problem = f"cannot ask the API server: {error}"
    if not problem:
        print("Every node is reset.")
        break
    if time.monotonic() > began + int(sys.argv[1]):
        sys.exit(f"Gave up waiting: {problem}. Run `nri-topology reset` there, or reboot them.")
    time.sleep(2)
