"""A state of 2 KB can unpack to megabytes, and the caches of its parts must not keep those."""

import pytest
from msgspec import Raw
from msgspec.structs import replace

from nri_plugin.formats.node_state import BadState, encode, pack
from nri_plugin.whatif import restore
from tests.extender.world import world

PADDING = " " * 1_000_000


@pytest.mark.parametrize("part", ["config", "kubelet", "withheld"])
async def test_a_padded_part_is_refused(part):
    async with world(1) as found:
        state = found.fleet.node("node-0").placement.state()
    if part == "withheld":
        padded = "0," * 20_000 + "0"
    else:
        padded = Raw(b"{" + PADDING.encode() + bytes(getattr(state, part))[1:])
    with pytest.raises(BadState, match="KiB"):
        restore.restore(replace(state, **{part: padded}))


async def test_a_padded_config_is_not_kept_for_its_profiles():
    async with world(1, config="profiles: [{name: p, defaults: {align: l3}}]") as found:
        placement = found.fleet.node("node-0").placement
    state = placement.state()
    text = pack(encode(replace(state, config=Raw(b"{" + PADDING.encode() + bytes(state.config)[1:]))))
    assert restore.config_with_profiles(placement)
    assert not restore.config_with_profiles(type("Published", (), {"text": text}))
