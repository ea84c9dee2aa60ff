"""The core decides as it did when these thousands of seeded histories were recorded."""

import json
from pathlib import Path

import pytest

from tests.policy import hard_histories, histories


@pytest.mark.parametrize(
    ("module", "kind"),
    [pytest.param(module, kind, id=kind) for module in (histories, hard_histories) for kind in module.KINDS],
)
def test_every_history_ends_as_recorded(module, kind):
    recorded = json.loads(Path(module.__file__).with_suffix(".json").read_text())[kind]
    changed = [s for s in range(module.SEEDS) if module.digest(kind, s) != recorded[6 * s : 6 * s + 6]]
    assert changed == []
