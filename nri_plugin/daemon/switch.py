"""Loads and runs locality while the config enables it. A node that never does so pays nothing for it."""

import os
from pathlib import Path

from nri_plugin.formats.status import ContainerView, LocalityView
from nri_plugin.host.files import RUN_FOLDER
from nri_plugin.host.footprint import HOME_NOTES
from nri_plugin.report.exposition import Family
from nri_plugin.report.ports import LocalityReport
from nri_plugin.service.ports import DeviceLookup
from nri_plugin.service.service import Service
from nri_plugin.support.tasks import Clock

_POLL_SECONDS = 0.5  # as for the config file, so that it needs no wake-up of its own


class LocalitySwitch(LocalityReport):
    """Stands for locality before the reporters, whether or not it is running."""

    def __init__(self) -> None:
        self._running = LocalityReport()

    async def run(self, service: Service, host_root: Path, devices: DeviceLookup, clock: Clock) -> None:
        # A run that was killed may have left pods on their caches.
        left_over = os.access(host_root / RUN_FOLDER / HOME_NOTES, os.F_OK)
        while True:
            if left_over or service.view.config.locality.enabled:
                from nri_plugin.locality.keeper import LocalityKeeper

                self._running = keeper = LocalityKeeper(service, host_root, devices, clock)
                try:
                    with service.listener.also(keeper):
                        await keeper.run()
                finally:
                    self._running, left_over = LocalityReport(), False
                    del keeper
            await clock.tick(_POLL_SECONDS)

    def overview(self) -> LocalityView | None:
        return self._running.overview()

    def describe(self, container: ContainerView) -> ContainerView:
        return self._running.describe(container)

    def families(self) -> list[Family]:
        return self._running.families()
