"""Runs the code of one tree, this one or a release's, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from nri_plugin.sim.node import REAL_WORLD

PROJECT = Path(__file__).parents[2]


def python(tree, *arguments, stdin=""):
    """The JSON that it prints."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(REAL_WORLD)}
    done = subprocess.run(
        [sys.executable, "-P", *map(str, arguments)],
        env=env | {"PYTHONPATH": str(tree)},
        input=stdin,
        capture_output=True,
        text=True,
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def command(tree, *arguments, stdin=""):
    return python(tree, "-m", "nri_plugin", *arguments, stdin=stdin)


def fields(value, path=""):
    """The path and the type of everything in a JSON document that is not null."""
    if isinstance(value, dict):
        return {each for key, item in value.items() for each in fields(item, f"{path}.{key}")} | {path}
    if isinstance(value, list):
        return {each for item in value for each in fields(item, f"{path}[]")} | {path}
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}
