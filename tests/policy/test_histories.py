"""The core decides as the release did, over thousands of seeded histories."""

import json
from pathlib import Path

import pytest

from tests.policy.histories import KINDS, SEEDS, digest

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_every_history_ends_as_in_the_release(kind):
    recorded = [RELEASED[kind][6 * seed : 6 * seed + 6] for seed in range(SEEDS)]
    assert [seed for seed in range(SEEDS) if digest(kind, seed) != recorded[seed]] == []
