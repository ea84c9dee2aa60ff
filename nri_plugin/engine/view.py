"""What may be read of a node."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nri_plugin.formats.status import ContainerView, Snapshot

if TYPE_CHECKING:
    from nri_plugin.engine.engine import Engine


def snapshot(engine: "Engine", containers: Iterable[ContainerView] | None = None) -> Snapshot:
    """The node as it is now. By default it lists all the containers that the engine knows."""
    if containers is None:
        containers = map(ContainerView.of, engine.decisions())
    return Snapshot(
        engine.machine,
        tuple(containers),
        engine.pools.reserved,
        engine.shared_pool,
        engine.config.dry_run,
        engine.pools.warnings,
    )
