"""Finds the CRI socket through which NRI mode delivers changes."""

import os
from dataclasses import dataclass
from pathlib import Path

from nri_plugin.runtime.version import CRI_O, Version

_CONTAINERD = "run/containerd/containerd.sock"
_K3S = "run/k3s/containerd/containerd.sock"  # RKE2's too
_CRI_O = "run/crio/crio.sock"


@dataclass(frozen=True)
class UpdateSocket:
    """Where to look: at the path that the operator gave, or at the usual ones under the host's root."""

    host_root: Path
    given: Path | None = None

    def candidates(self, runtime: Version) -> list[Path]:
        """The likeliest first. A CRI-O or k3s node may also have Docker's containerd, which serves no CRI."""
        if self.given:
            return [Path(str(self.given).removeprefix("unix:"))]
        if runtime.is_a(CRI_O):
            usual = [_CRI_O]
        elif "k3s" in runtime.version:
            usual = [_K3S, _CONTAINERD]
        else:
            usual = [_CONTAINERD, _K3S, _CRI_O]
        # /var/run is mostly a link to /run, which would lead out of the host's root.
        under = ("",) if os.path.islink(self.host_root / "var/run") else ("", "var")  # noqa: PTH114
        return [self.host_root / parent / path for path in usual for parent in under]

    def found(self, runtime: Version) -> list[Path]:
        return [path for path in self.candidates(runtime) if os.access(path, os.F_OK)]
