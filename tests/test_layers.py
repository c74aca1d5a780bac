"""Which parts may import which."""

import ast

import pytest

from tests.support import ROOT, run_python

LEAVES = ("tilepipe.errors", "tilepipe.dtypes", "tilepipe.emitted")
ALLOWED = {
    "dialects": (),
    "lowering": ("dialects",),
    "targets": ("dialects", "lowering"),
    "tilepipe/frontend": ("dialects", "language"),
    "tilepipe/sim": ("dialects",),
}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_layers(folder):
    allowed = (*LEAVES, *(f"tilepipe.{name}" for name in (*ALLOWED[folder], folder.split("/")[-1])))
    ours = {name for name in imports(folder) if name.startswith("tilepipe")}
    assert ours
    assert {name for name in ours if not name.startswith(allowed)} == set()


@pytest.mark.parametrize(("backend", "other"), [("gluon", "tl"), ("tl", "gluon")])
def test_back_ends_do_not_import_each_other(backend, other):
    assert not [name for name in imports(f"targets/{backend}") if f"targets.{other}" in name]


def test_importing_and_pipelining_load_nothing_heavy():
    code = """
import sys, tilepipe
print("xdsl.dialects.builtin" in sys.modules)
import tilepipe.lowering.passes, tilepipe.sim
print(sorted({"triton", "torch", "ml_dtypes"} & set(sys.modules)))
"""
    assert run_python(code).split() == ["False", "[]"]
