"""Changes that happen whole or not at all."""

from dataclasses import fields

from nri_plugin.engine.containers import ContainerIndex


class Transaction:
    """If its block raises, the containers and their ledger go back to what they were."""

    def __init__(self, containers: ContainerIndex) -> None:
        self._containers, self._outer = containers, containers.undo_log

    def __enter__(self) -> None:
        self._log = self._containers.undo_log = [] if self._outer is None else self._outer
        self._start = len(self._log)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if kind:
            self._undo()
        self._containers.undo_log = self._outer

    def _undo(self) -> None:
        containers = self._containers
        containers.undo_log = None
        while len(self._log) > self._start:
            running, was = self._log.pop()
            if was is None:
                containers.remove(running)
            else:
                for field in fields(running):
                    setattr(running, field.name, getattr(was, field.name))
                containers.add(running)
