import importlib.util
import os
import tempfile

import pytest

# Before anything compiles: the tests must not depend on, or fill, the user's caches.
_CACHE = tempfile.TemporaryDirectory(prefix="tilepipe-tests-")
os.environ["TILEPIPE_CACHE_DIR"] = _CACHE.name
os.environ["TRITON_CACHE_DIR"] = f"{_CACHE.name}/triton"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch", reason="the GPU tests need torch")
        if not torch.cuda.is_available():
            pytest.skip("torch finds no GPU")
    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed; it runs on Linux")
