import json
import os

import pytest

from nri_plugin.kube.kubeconfig import find_user_config
from nri_plugin.support.text import BadInput
from tests.support.kube import write_kubeconfig


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


def test_the_default_is_in_the_home_directory(tmp_path):
    with pytest.raises(BadInput, match=r"no kubeconfig at .*\.kube"):
        find_user_config(None, None)
    (tmp_path / ".kube").mkdir()
    write_kubeconfig(tmp_path / ".kube/config", "https://127.0.0.1:1")
    assert find_user_config(None, None).config.cluster.server == "https://127.0.0.1:1"


def test_several_files_merge_and_each_has_its_own_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    first = {
        "current-context": "mine",
        "contexts": [{"name": "mine", "context": {"cluster": "test", "user": "test"}}],
    }
    (tmp_path / "first").write_text("\ufeff" + json.dumps(first))
    write_kubeconfig(tmp_path / "other/second", "https://127.0.0.1:2", **{"certificate-authority": "ca.crt"})
    monkeypatch.setenv(
        "KUBECONFIG", os.pathsep.join(str(tmp_path / each) for each in ("absent", "first", "other/second"))
    )
    config = find_user_config(None, None).config
    assert (config.context_name, config.cluster.certificate_auth) == ("mine", str(tmp_path / "other/ca.crt"))
    with pytest.raises(BadInput, match=r"no context 'mien'.*mine"):
        find_user_config(None, "mien")
