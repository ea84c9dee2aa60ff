"""The manual's examples load, and its links lead somewhere."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from nri_plugin.model.config import Config, parse_config
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.policy.allocator.read import read_request
from tests.support.command import command

PROJECT = Path(__file__).parents[1]
CHART = PROJECT / "deploy/helm/nri-topology"
PAGES = [
    *PROJECT.glob("*.md"),
    *PROJECT.glob("docs/*.md"),
    *PROJECT.glob("lab/*.md"),
    *PROJECT.glob("bench/**/*.md"),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


EXAMPLES = [
    pytest.param(text, id=f"{page.stem}-{n}") for page in PAGES for n, text in enumerate(blocks(page, "yaml"))
]


@pytest.mark.parametrize("text", EXAMPLES)
def test_a_yaml_example_loads(text):
    document = yaml.safe_load(text)
    if text.startswith("# values.yaml"):
        defaults = yaml.safe_load((CHART / "values.yaml").read_text())
        jsonschema.validate(defaults | document, json.loads((CHART / "values.schema.json").read_text()))
    elif document.get("kind") == "KubeletConfiguration":
        assert document["apiVersion"].startswith("kubelet.config.k8s.io/")
    elif "kind" in document:
        result = command("plan", "-", "--machine", "epyc-9654-2p-nps1", "-o", "json", stdin=text)
        assert result.status == 0 and result.json["containers"]
        assert "ignored" not in result.out
    elif all("." in key for key in document):
        pod = Pod("id", "uid", "default", "pod", QoS.GUARANTEED, annotations=document)
        request = read_request(pod, "main", Resources(millicpu=2000), Config())
        assert request.terms and not request.problems and not request.warnings
    else:
        assert isinstance(parse_config(text), Config)


def test_the_config_page_shows_every_default():
    (text,) = blocks(PROJECT / "docs/config.md", "yaml")
    assert parse_config(text) == Config()
    assert list(yaml.safe_load(text)) == list(Config.__struct_encode_fields__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^\s)#]*)#?([^\s)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
