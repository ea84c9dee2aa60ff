import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import logging, sys
from nri_plugin.model.outputs import *
from nri_plugin.model.reasons import *
from nri_plugin.report.log import DecisionLog, configure_logging
from tests.support.kube import decision, make_pod, refusal
configure_logging(sys.argv[1], "info")
listener, log = DecisionLog(), logging.getLogger("nri_plugin.test")
"""
NASTY = "a\nERROR forged\x1b[31m\u2028\udc80 %s"
PROJECT = Path(__file__).parents[2]


def run(script, format="text", **streams):
    command = [sys.executable, "-c", PRELUDE + script, format]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(command, cwd=PROJECT, check=True, text=True, timeout=60, **streams)


def test_text_has_one_line_a_decision_and_only_news():
    script = f"""
listener.decided(decision())
listener.decided(decision(trigger=Trigger.RESTORED))
listener.decided(refusal({NASTY!r}))
listener.noticed(Notice(Topic.FENCE, False, "no bus"))
logging.getLogger("httpx2").info("a library's chatter")
"""
    assert [line.split(" ", 1)[1] for line in run(script).stderr.splitlines()] == [
        "INFO    default/db/main created exclusive cpus=2-5 mems=0: pinned inside one L3",
        r"WARNING default/db/main created refused mems=0: a\nERROR forged\x1b[31m\u2028\udc80 %s",
        "WARNING fence: no bus",
    ]


def test_json_has_fields_and_keeps_a_traceback_on_its_line():
    script = f"listener.decided(refusal({NASTY!r})); log.error('bug', exc_info=ValueError('a\\nb'))"
    refused, bug = map(json.loads, run(script, "json").stderr.splitlines())
    assert (refused["level"], refused["pod"], refused["class"]) == ("warning", "db", "refused")
    assert refused["reasons"] == [NASTY]
    assert bug["exception"] == "ValueError: a\nb"


def test_a_stuck_reader_holds_up_neither_logging_nor_exit():
    unread, stderr = os.pipe()
    try:
        assert (
            run("for _ in range(6000): log.info('x' * 200)\nprint('done')", stderr=stderr).stdout == "done\n"
        )
    finally:
        os.close(unread)
        os.close(stderr)


def test_dropped_lines_are_owned_up_to():
    script = """
from nri_plugin.report import log as module
module.MAX_WAITING_LINES = 0
log.info("one"); log.info("two")
module.MAX_WAITING_LINES = 10
log.info("three")
"""
    gap, last = run(script).stderr.splitlines()
    assert "2 log lines were dropped" in gap
    assert last.endswith("three")


def test_a_reader_that_has_gone_is_harmless():
    gone, stderr = os.pipe()
    os.close(gone)
    assert run("log.info('x'); logging.shutdown(); print('done')", stderr=stderr).stdout == "done\n"
    os.close(stderr)


@pytest.mark.skipif(sys.platform == "win32", reason="needs preexec_fn")
def test_whatever_takes_a_closed_stderrs_place_is_not_written_to(tmp_path):
    script = f"file = open({str(tmp_path / 'other')!r}, 'w'); log.error('x'); print(file.fileno())"
    assert run(script, preexec_fn=lambda: os.close(2)).stdout == "2\n"
    assert (tmp_path / "other").read_text() == ""
