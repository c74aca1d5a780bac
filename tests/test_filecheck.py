"""Runs the RUN lines of tests/filecheck/."""

import re
import shlex

import pytest

from tests.support import ROOT, run_command

RUNS = [
    pytest.param(path, command, id=f"{path.name}-{number}")
    for path in sorted(ROOT.glob("tests/filecheck/*.mlir"))
    for number, command in enumerate(re.findall(r"// RUN: (.*)", path.read_text()))
]


@pytest.mark.parametrize(("path", "command"), RUNS)
def test_filecheck(path, command):
    done = run_command(
        ["bash", "-o", "pipefail", "-c", command.replace("%s", shlex.quote(str(path)))]
    )
    assert done.returncode == 0, done.stdout + done.stderr
