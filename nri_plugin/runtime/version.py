"""What is known of each container runtime's versions."""

import re
from dataclasses import dataclass

CONTAINERD, CRI_O = "containerd", "cri-o"


@dataclass(frozen=True)
class Version:
    """A runtime, as it introduces itself."""

    name: str = ""
    version: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip() or "the runtime"

    @property
    def number(self) -> tuple[int, ...]:
        """The version's three numbers, or none if it has another form."""
        match = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?", self.version)
        return tuple(map(int, match.groups("0"))) if match else ()

    def is_a(self, name: str, since: tuple[int, ...] = ()) -> bool:
        return self.name.lower() == name and self.number >= since

    @property
    def speaks_nri(self) -> bool:
        return self.is_a(CONTAINERD, (1, 7)) or self.is_a(CRI_O, (1, 26))

    @property
    def can_deadlock(self) -> bool:
        """Whether the runtime can deadlock when a plugin registers (containerd#10085)."""
        return self.is_a(CONTAINERD) and self.number < (1, 7, 16)

    @property
    def lists_creations(self) -> bool:
        """Whether Synchronize waits for the containers that are being created, rather than leave them out."""
        return self.is_a(CONTAINERD, (2, 0, 3)) or (self.is_a(CONTAINERD, (1, 7, 26)) and self.number < (2,))
