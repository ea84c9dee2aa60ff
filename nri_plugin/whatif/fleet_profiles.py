"""The profiles in force anywhere in a cluster. Pools may differ, and each node publishes its own."""

from collections import Counter
from collections.abc import Callable, Mapping

import msgspec

from nri_plugin.formats.node_placement import Placement
from nri_plugin.model.config import Config


class _ConfigOnly(msgspec.Struct):
    """A node's state, of which the rest is skipped."""

    config: msgspec.Raw


class FleetProfiles:
    """The distinct configs that have profiles, among those that the nodes have published."""

    def __init__(
        self, namespace_labels: Callable[[str], Mapping[str, str] | None] = lambda name: None
    ) -> None:
        self.namespace_labels = namespace_labels
        self.configs: dict[bytes, Config] = {}  # by their published text
        self._by_node: dict[str, bytes] = {}
        self._users: Counter[bytes] = Counter()

    def update(self, node_name: str, placement: Placement | None) -> None:
        if text := self._enter(placement.text if placement else ""):
            self._users[text] += 1
        if old := self._by_node.pop(node_name, None):
            self._users[old] -= 1
            if not self._users[old]:
                del self._users[old], self.configs[old]
        if text:
            self._by_node[node_name] = next(known for known in self.configs if known == text)  # one copy

    def _enter(self, state: str) -> bytes:
        """Return the text of the state's config, if that can be read and has profiles."""
        if '"profiles":' not in state:
            return b""
        try:
            text = bytes(msgspec.json.decode(state, type=_ConfigOnly).config)
            config = self.configs.get(text) or msgspec.json.decode(text, type=Config)
        except (msgspec.DecodeError, RecursionError):
            return b""
        if not config.profiles:
            return b""
        self.configs[text] = config
        return text
