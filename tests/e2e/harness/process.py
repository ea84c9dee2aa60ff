"""Running commands and waiting, always with a bound."""

import os
import subprocess
import time
from pathlib import Path

PROJECT = Path(__file__).parents[3]

# Seconds. Only a failing test waits this long, so it allows for emulation on a busy host.
PATIENCE = int(os.environ.get("LAB_PATIENCE", 240))
# How many times longer than usual the tests that repeat themselves go on.
SOAK = int(os.environ.get("LAB_SOAK", 1))


class CommandFailed(AssertionError):
    pass


def execute(*command, input=None, timeout=PATIENCE, check=True):
    """Returns what the command printed."""
    command = [str(word) for word in command]
    done = subprocess.run(command, input=input or "", capture_output=True, text=True, timeout=timeout)
    if check and done.returncode:
        raise CommandFailed(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def lab(*arguments, **options):
    return execute(PROJECT / "lab/lab", *arguments, **options)


def eventually(probe, timeout=None, every=1):
    """Returns the first true result of `probe`. A failed assertion or command in it means "not yet"."""
    timeout = timeout or PATIENCE
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := probe():
                return result
            failure = AssertionError(f"still {result!r} after {timeout} s")
        except AssertionError as error:
            failure = error
        if time.monotonic() > deadline:
            raise failure
        time.sleep(every)
