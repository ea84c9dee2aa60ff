"""Logs, as text or JSON. Writing never waits for whoever reads them."""

import json
import logging
import os
import queue
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from nri_plugin.model.outputs import Decision, Notice, Trigger
from nri_plugin.service.ports import Listener
from nri_plugin.support.text import plain

MAX_WAITING_LINES = 4096
FLUSH_SECONDS = 1.0

log = logging.getLogger(__name__)


def configure_logging(format: str = "text", level: int | str = logging.INFO) -> None:
    """Log our own messages from `level` up, and libraries' from warnings up."""
    # If stderr was closed at the start, its descriptor may by now be the runtime's socket.
    handler = BackgroundHandler(2) if sys.__stderr__ else logging.NullHandler()
    handler.setFormatter(JsonFormatter() if format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("nri_plugin").setLevel(level.upper() if isinstance(level, str) else level)
    logging.captureWarnings(True)


class DecisionLog(Listener):
    """One line for each decision, and for each change in the node's state."""

    def decided(self, decision: Decision) -> None:
        if decision.trigger is Trigger.RESTORED:
            level = logging.DEBUG
        else:
            level = logging.WARNING if any(reason.warning for reason in decision.reasons) else logging.INFO
        if not log.isEnabledFor(level):
            return
        fields: dict[str, Any] = {
            "namespace": decision.pod.namespace,
            "pod": decision.pod.name,
            "container": decision.container,
            "class": decision.class_,
            "trigger": decision.trigger,
            "cpus": str(decision.cpus),
            "mems": str(decision.mems),
            "reasons": [reason.text for reason in decision.reasons],
        }
        where = "".join(f" {key}={fields[key]}" for key in ("cpus", "mems") if fields[key])
        summary = f"{decision.pod}/{decision.container} {decision.trigger} {decision.class_}{where}"
        log.log(level, "%s: %s", summary, "; ".join(fields["reasons"]), extra={"fields": fields})

    def noticed(self, notice: Notice) -> None:
        level = logging.INFO if notice.ok else logging.WARNING
        fields = {"topic": notice.topic, "ok": notice.ok}
        log.log(level, "%s: %s", notice.topic, notice.text, extra={"fields": fields})


class TextFormatter(logging.Formatter):
    """A log record as one line of text."""

    def format(self, record: logging.LogRecord) -> str:
        line = f"{_time(record)} {record.levelname:<7} {plain(record.getMessage())}"
        if record.exc_info:
            # Indented, so that nothing in an exception's text can pass for a line of its own.
            traceback = self.formatException(record.exc_info).split("\n")
            line += "".join(f"\n    {plain(each)}" for each in traceback)
        return line


class JsonFormatter(logging.Formatter):
    """A log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class BackgroundHandler(logging.Handler):
    """Writes from a thread. While the reader is stuck, lines past a limit are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._waiting: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._waiting.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            gap = f"{self._dropped} log lines were dropped, as nothing was reading them"
            self._waiting.put(self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, gap, (), None)))
            self._dropped = 0
        try:
            self._waiting.put(self.format(record))
        except Exception as error:  # logging's own way to report this would block on stderr
            self._waiting.put(f"a log line of {record.name} could not be formatted: {error!r}")

    def flush(self) -> None:
        """Write out what is queued. `logging` calls this at exit."""
        written = threading.Event()
        self._waiting.put(written)
        written.wait(FLUSH_SECONDS)

    def _write_forever(self) -> None:
        while True:
            item = self._waiting.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            # Not through sys.stderr: a thread stuck there holds a lock that the interpreter needs to exit.
            data = f"{item}\n".encode()
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
