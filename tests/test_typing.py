"""Users' code gets real types from both checkers."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import EXAMPLES, ROOT

USERS_CODE = [ROOT / "tests" / "typed_usage.py", EXAMPLES]


@pytest.mark.parametrize(
    "command",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=["mypy", "pyright"],
)
def test_users_code_checks(command):
    pytest.importorskip(command[0])
    if command[0] == "pyright" and not shutil.which("node"):
        pytest.skip("pyright needs Node.js on PATH")
    checked = subprocess.run(
        [sys.executable, "-m", *command, *USERS_CODE],
        cwd=ROOT,
        env=os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},  # Or it asks PyPI for news.
        capture_output=True,
        text=True,
        check=False,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
