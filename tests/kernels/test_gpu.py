"""Runs on a real GPU. `python benchmarks/gpu.py` runs these and then times the kernels."""

import runpy

import numpy as np
import pytest

import tilepipe as tp
from benchmarks.gallery_cases import CASES, assert_close
from examples.matmul import matmul
from tests.kernels.test_language import axpy, gated, lagging, linear, nested, scan, staged
from tests.support import integers, matrices
from tilepipe.runtime.devices import Device

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["best", "cp.async", "cp.async and wgmma", "producer warp", "triton"])
def path(request):
    """On an H100, restricting the queues also runs the code that an A100 gets."""
    device = Device("cuda", 0)
    if request.param in ("cp.async and wgmma", "producer warp") and device.architecture != "sm_90":
        pytest.skip("this needs sm_90")
    if request.param == "producer warp":
        return {"warp_specialize": True}
    if request.param.startswith("cp.async"):
        return {
            "target": tp.Target(device.target()).export() | {"queues": request.param.split(" and ")}
        }
    return {"backend": "triton"} if request.param == "triton" else {}


def on_gpu(torch, arrays):
    return [torch.from_numpy(x).cuda() if isinstance(x, np.ndarray) else x for x in arrays]


def assert_product(torch, a, b, c):
    assert torch.equal(c, (a.double() @ b.double()).to(c.dtype))


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_every_trip_count(torch, path, depth):
    k = matmul.compile(*on_gpu(torch, matrices(256, 256, 256)), **path, bk=32, depth=depth)
    for trips in [*range(2 * depth + 2), 64]:
        a, b, c = on_gpu(torch, matrices(1096, 2056, 32 * trips))
        k(a, b, c)
        assert_product(torch, a, b, c)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("size", [(67, 131, 193), (200, 136, 264)])
def test_dtypes_and_ragged_sizes(torch, path, dtype, size):
    a, b, c = (x.to(getattr(torch, dtype)) for x in on_gpu(torch, matrices(*size)))
    matmul(a, b, c, **path, bm=64, bn=64, bk=32)
    assert_product(torch, a, b, c)


def test_column_major_factors_and_wide_tiles(torch, path):
    a, b, c = on_gpu(torch, matrices(512, 512, 512))
    matmul(a.T, b.T, c, **path, bn=256)
    assert_product(torch, a.T, b.T, c)


def test_f32_is_not_rounded_to_tf32(torch, path):
    a = torch.full((64, 64), 1 + 2**-20, device="cuda")
    c = torch.empty_like(a)
    matmul(a, torch.eye(64, device="cuda"), c, **path, bm=64, bn=64, bk=32)
    assert torch.equal(c, a)


@pytest.mark.parametrize(
    ("kernel", "arrays", "constants"),
    [
        (axpy, [integers(1000), integers(1000, seed=1), integers(1000), 0.5], {}),
        (
            linear,
            [integers((2, 70, 104)), integers((40, 104)), integers(40), integers((2, 70, 40))],
            {},
        ),
        (
            gated,
            [
                integers((64, 112)),
                integers((112, 32)),
                integers((112, 32), seed=1),
                integers((64, 32)),
            ],
            {},
        ),
        (staged, matrices(64, 64, 144), {"stages": (0, 1, 3), "orders": (0, 2, 1)}),
        (
            scan,
            [integers((40, 64), np.float32), integers((40, 64), np.float32, 1)],
            {"distance": 2},
        ),
        (lagging, [integers((5, 32)), integers(32)], {}),
        (nested, matrices(64, 32, 136), {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_gpu_agrees_with_the_simulator(torch, path, kernel, arrays, constants):
    tensors = on_gpu(torch, arrays)
    simulated = [x.copy() if isinstance(x, np.ndarray) else x for x in arrays]
    k = kernel.compile(*tensors, **path, **constants)
    k(*tensors)
    k.simulate(*simulated)
    for tensor, array in zip(tensors, simulated):
        if isinstance(array, np.ndarray):
            np.testing.assert_array_equal(tensor.cpu().numpy(), array)


@pytest.mark.parametrize("path", ["best", "cp.async", "producer warp", "triton"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_the_gallery_equals_numpy(torch, path, name):
    case = CASES[name]
    for trips in (1, 2, 9):
        arrays = case.arguments(trips, "ragged", blocks=3)
        tensors = on_gpu(torch, arrays)
        case.kernel(*tensors, **path)
        assert_close(tensors[case.output].cpu().numpy(), case.expected(arrays))


class Foreign:
    def __init__(self, tensor, protocol):
        self.tensor = tensor
        setattr(self, protocol, getattr(tensor, protocol))


@pytest.mark.parametrize("protocol", [None, "__dlpack__", "__cuda_array_interface__"])
def test_it_runs_on_the_current_stream(torch, protocol):
    a, b, c = on_gpu(torch, matrices(256, 256, 256))
    k, late = matmul.compile(a, b, c), torch.zeros_like(a)
    k(a, b, c)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.copy_(2 * a)
        k(*(Foreign(x, protocol) if protocol else x for x in (late, b, c)))
    torch.cuda.synchronize()
    assert_product(torch, 2 * a, b, c)


def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    a, b, c = map(cupy.asarray, matrices(200, 136, 264))
    matmul(a, b, c)
    assert (c == a.astype("f") @ b.astype("f")).all()


def test_the_emitted_file_runs_by_itself(torch, path, tmp_path):
    a, b, c = on_gpu(torch, matrices(256, 256, 256))
    (tmp_path / "emitted.py").write_text(matmul.compile(a, b, c, **path).source)
    runpy.run_path(str(tmp_path / "emitted.py"))["launch"](a, b, c)
    assert_product(torch, a, b, c)
