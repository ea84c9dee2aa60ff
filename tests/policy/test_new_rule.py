"""The rule in docs/architecture.md, added to a copy of the package as that page says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def test_the_documented_rule_works_everywhere(tmp_path):
    page = (PROJECT / "docs/architecture.md").read_text()
    (source,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    rules = shutil.copytree(PROJECT / "nri_plugin", tmp_path / "nri_plugin") / "policy/rules"
    (rules / "numa.py").write_text(source)
    listed = (rules / "__init__.py").read_text().replace("    OwnL3(),\n", "    OwnL3(),\n    OwnNode(),\n")
    (rules / "__init__.py").write_text(f"from nri_plugin.policy.rules.numa import OwnNode\n{listed}")

    checks = Path(__file__).with_name("new_rule_checks.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", "pythonpath=", checks],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(PROJECT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "5 passed" in done.stdout, done.stdout
