"""What the reporters need besides the engine's view."""

from nri_plugin.formats.status import ContainerView, LocalityView
from nri_plugin.report.exposition import Family


class LocalityReport:
    """What locality has to show. As it is here, that is nothing."""

    def overview(self) -> LocalityView | None:
        return None

    def describe(self, container: ContainerView) -> ContainerView:
        """Return a container with the CPUs that its pod's caches leave it, and the reasons."""
        return container

    def families(self) -> list[Family]:
        return []
