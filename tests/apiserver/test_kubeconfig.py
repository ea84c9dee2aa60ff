"""The real API server takes us for the same user as kubectl, with the same kubeconfig."""

import json
import subprocess
from contextlib import aclosing

import pytest

from nri_plugin.formats.kinds import Resource
from nri_plugin.kube.client import Api
from nri_plugin.kube.kubeconfig import user_context
from tests.support.kube import write_exec_plugin, write_kubeconfig

WHO_AM_I = Resource("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews")
VIEWER = {"as": "viewer", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"acme.com/x": ["1", "2"]}}


@pytest.mark.parametrize(
    "case", ["v1", "v1beta1", "impersonation", "token file first", "token before plugin"]
)
async def test_we_are_who_kubectl_is(control_plane, tmp_path, case):
    admin, ours = (user_context(each, None) for each in (control_plane.admin, control_plane.ours))
    plugin = write_exec_plugin(tmp_path, case if case.startswith("v1") else "v1", {"token": admin.user.token})
    (tmp_path / "token").write_text(admin.user.token)
    user = {
        "impersonation": {"exec": plugin, **VIEWER},
        "token file first": {"token": ours.user.token, "tokenFile": "token"},
        "token before plugin": {"token": ours.user.token, "exec": plugin},
    }.get(case, {"exec": plugin | {"provideClusterInfo": True}})
    cluster = {
        "certificate-authority": admin.cluster.certificate_authority,
        "tls-server-name": "kubernetes.default",
        "extensions": [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "us"}}],
    }
    path = write_kubeconfig(tmp_path / "config", admin.cluster.server, user, **cluster)
    kubectl = control_plane.programs["kubectl"], f"--kubeconfig={path}", f"--cache-dir={tmp_path}/cache"
    theirs = json.loads(
        subprocess.check_output([*kubectl, "auth", "whoami", "-ojson"], stdin=subprocess.DEVNULL)
    )
    async with aclosing(Api(user_context(path, None))) as api:
        assert (await api.create(WHO_AM_I, {}))["status"] == theirs["status"]
    if case.startswith("v1"):
        to_kubectl, to_us = map(json.loads, filter(None, (tmp_path / "calls").read_text().splitlines()))
        assert to_us == to_kubectl
