import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("arguments", [[], ["--machine", "xeon-d-1718t-1p"]])
def test_the_demo_shows_pinned_shared_and_refused_pods(arguments, tmp_path):
    # The user's own settings must not reach the simulated daemon.
    env = {**os.environ, "COLUMNS": "80", "KUBECONFIG": str(tmp_path / "missing")}
    command = [sys.executable, "-m", "nri_plugin", "demo", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    rows = {tuple(line[2:].split()[:2]) for line in result.stdout.splitlines()}
    assert {
        ("default/db/main", "exclusive"),
        ("default/web/main", "shared"),
        ("default/giant/main", "refused"),
    } <= rows
    assert max(map(len, result.stdout.splitlines())) <= 80
    if not arguments:
        said = " ".join(result.stdout.split())
        assert "is narrowed: 1 cache" in said and "is widened: 4 caches" in said
        assert "so cron moves: 1 cache" in said and "the whole shared pool again" in said
