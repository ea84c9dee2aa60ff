"""Finds kubelet's flags on k3s and RKE2, which take them as `kubelet-arg`."""

import re

from nri_plugin.kubelet.files import NodeFiles

_DISTRIBUTIONS = ("k3s", "rke2")
_UNIT_ARG = re.compile(r"--kubelet-arg(?:=|[\s\\\"']+)[\"']?([^\s\"']+)")
_UNIT_CONFIG = re.compile(r"--config(?:=|[\s\\\"']+)[\"']?(/[^\s\"'$]+)")


def is_rancher(files: NodeFiles) -> bool:
    return any(files.exists(f"/var/lib/rancher/{name}/agent") for name in _DISTRIBUTIONS)


def kubelet_args(files: NodeFiles) -> list[str] | None:
    """Return the flags as `name=value`, the last winning. None if there is neither a config nor a unit."""
    seen_before = len(files.sources)
    args: list[str] = []
    for name in _DISTRIBUTIONS:
        patterns = f"{name}*.service", f"{name}*.service.d/*.conf"
        paths = [path for pattern in patterns for path in files.matching("/etc/systemd/system", pattern)]
        units = [files.uncommented(path) for path in paths]
        config = f"/etc/rancher/{name}/config.yaml"
        if named := _UNIT_CONFIG.findall("\n".join(units)):
            files.expect(config := named[-1])
        drop_ins = [each for each in files.matching(f"{config}.d", "*") if each.endswith((".yaml", ".yml"))]
        for path in config, *drop_ins:
            for key, value in files.mapping(path).items():
                if key in ("kubelet-arg", "kubelet-arg+"):
                    listed = value if isinstance(value, list) else [value]
                    args = [*(args if key.endswith("+") else ()), *map(str, filter(None, listed))]
        # Flags in the unit replace those in the config.
        for unit in units:
            args = _UNIT_ARG.findall(unit) or args
    return [arg.strip().lstrip("-") for arg in args] if len(files.sources) > seen_before else None
