"""The benchmarks compare with peers that are right, and read machine code rightly."""

import numpy as np
import pytest

from benchmarks.gallery_cases import CASES, assert_close
from tests.kernels.handwritten import run
from tests.support import ROOT

LAUNCH = """
def launch(name, form, constants, *arrays):
    PEERS[name][form](constants, *arrays)(warps=4)
"""


@pytest.mark.triton
@pytest.mark.parametrize("name", CASES)
def test_each_peer_equals_numpy(name):
    from types import SimpleNamespace

    from benchmarks.triton_gallery import PEERS

    case, source = CASES[name], (ROOT / "benchmarks/triton_gallery.py").read_text() + LAUNCH
    constants = SimpleNamespace(**case.constants(**case.small))
    for form in PEERS[name]:
        arrays = case.arguments(3, "ragged" if form == "TMA" else "odd", **case.small)
        expected = case.expected(arrays, **case.small)
        if name == "scan":  # The race check cannot tell that each thread keeps to its elements.
            arrays.append(np.empty_like(arrays[0]))
        named = {f"array{number}": array for number, array in enumerate(arrays)}
        run("triton", source, name=name, form=form, constants=constants, **named)
        assert_close(arrays[case.output], expected)
