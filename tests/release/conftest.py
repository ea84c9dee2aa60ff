"""Each release's own code, taken from git history, to compare with and to run."""

import os
import subprocess
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
RELEASES = ["ba19ba4", "cdce623"]


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """A directory that holds the release's tree."""
    archive = subprocess.run(["git", "-C", PROJECT, "archive", request.param], capture_output=True)
    if archive.returncode:
        problem = f"{request.param} is not in this clone's history"
        pytest.fail(problem) if os.environ.get("CI") else pytest.skip(problem)
    tree = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    return tree
