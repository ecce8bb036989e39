"""CI fails on a skip that is not explained."""

import subprocess
import sys
from pathlib import Path

MARKED = """
import pytest
def test_listed(): pytest.skip("needs a GPU")
def test_unlisted(): pytest.skip("no nginx")
@pytest.mark.skipif(True, reason="no shell")
def test_marked(): pass
"""


def test_only_listed_reasons_may_skip(tmp_path):
    (tmp_path / "test_marked.py").write_text(MARKED)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.skips", "--continue-on-collection-errors"]
    environment = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for flags, summary in ([], "4 skipped"), (["--strict-skips"], "1 failed, 1 skipped, 2 errors"):
        output = subprocess.run([*command, *flags], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert output.stdout.splitlines()[-1].startswith(summary)
