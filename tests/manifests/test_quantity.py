import pytest

from nri_plugin.manifests.quantity import parse_thousandths, whole
from nri_plugin.support.text import BadInput


@pytest.mark.parametrize(
    "text",
    [
        "2",
        "2.",
        "2.0",
        "+2",
        "002",
        " 2 ",
        "2000m",
        "2000000u",
        "2000000000n",
        "0.002k",
        "2e0",
        ".2E1",
        "20e-1",
    ],
)
def test_spellings_of_two(text):
    assert parse_thousandths(text) == 2000


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1.5Gi", 3 << 29),
        ("1Ki", 1024),
        ("129M", 129_000_000),
        ("129e6", 129_000_000),
        ("1E", 10**18),
        ("1Ei", 1 << 60),
        ("128974848000m", 128_974_848),
        ("100m", 1),
        ("1e999", 2**63 - 1),
    ],
)
def test_sizes(text, size):
    assert whole(parse_thousandths(text)) == size


def test_fractions_of_a_thousandth_round_up():
    assert [parse_thousandths(text) for text in ("0.0001", "1.9991", "0.1", "-0")] == [1, 2000, 100, 0]


@pytest.mark.parametrize(
    "text", ["", "Gi", "1K", "1gi", "1GB", "1 Gi", "1,5", "1e3Mi", "-1", "inf", "1e999999999"]
)
def test_what_kubernetes_rejects(text):
    with pytest.raises(BadInput):
        parse_thousandths(text)
