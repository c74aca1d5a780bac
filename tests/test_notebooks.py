"""The stored notebooks are fit to read. `.ci/run` executes them."""

import json
import re

import pytest

from tests.support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
LOCAL = re.compile(r"(?<![\w.:/<])/(?:tmp|home|Users|var|usr|opt|work|root)/|ipykernel_|\d{6}\.py")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)


def cells(path, kind):
    return [c for c in json.loads(path.read_bytes())["cells"] if c["cell_type"] == kind]


@each_notebook
def test_it_was_run_from_the_top_without_errors_or_warnings(path):
    code = cells(path, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert any("image/svg+xml" in output.get("data", {}) for output in outputs)


@each_notebook
def test_it_is_small_and_holds_nothing_of_one_machine(path):
    """`python notebooks/refresh.py` stores it so."""
    assert not LOCAL.findall(path.read_text(encoding="utf-8"))
    assert not any("execution" in cell["metadata"] for cell in cells(path, "code"))
    assert path.stat().st_size < 300_000


@each_notebook
def test_links(path):
    text = "".join(line for cell in cells(path, "markdown") for line in cell["source"])
    for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (path.parent / link).exists(), link
