"""Times the f16 matmul beside cuBLAS, and the gallery beside its Triton peers, on this GPU.

python -m benchmarks.speed
"""

import importlib.util
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import tilepipe as tp
from benchmarks.configs import print_table
from benchmarks.gallery_cases import CASES
from tilepipe.targets.target import architecture

MATMUL_GOAL, ATTENTION_GOAL = 1.0, 1.2
SIZES = (4096, 8192)
TILES = [
    {"bm": 128, "bn": 256, "bk": 64, "depth": 3},
    {"bm": 128, "bn": 256, "bk": 64, "depth": 4},
    {"bm": 128, "bn": 128, "bk": 64, "depth": 3},
]

_LARGE_PRODUCT = {"trips": 64, "blocks": 32}
_LONG_ROWS = {"trips": 32, "blocks": 256}
WORKLOADS = [
    ("flash_attention", {"trips": 0, "blocks": 128}, {}),
    ("flash_attention", {"trips": 0, "blocks": 128}, {"dim": 128}),
    ("linear", _LARGE_PRODUCT, {}),
    ("two_level_matmul", _LARGE_PRODUCT, {}),
    ("grouped_matmul", {"trips": 32, "blocks": 16}, {}),
    ("block_sparse_matmul", _LARGE_PRODUCT, {}),
    ("int4_matmul", {"trips": 32, "blocks": 32}, {}),
    ("paged_attention", {"trips": 32, "blocks": 128}, {}),
    ("scan", _LONG_ROWS, {}),
    ("softmax", _LONG_ROWS, {}),
    ("layer_norm", _LONG_ROWS, {}),
]
"""Each kernel with the size of its arguments, and changes to its constants."""


def microseconds(run):
    import triton.testing

    # A graph leaves out the time that Python takes to launch.
    return 1e3 * triton.testing.do_bench_cudagraph(run, rep=50, return_mode="median")


def on_gpu(array):
    import torch

    return torch.from_numpy(array).cuda()


def has_tma():
    import torch

    return torch.cuda.get_device_capability() >= (9, 0)


def timings(runs, output):
    """The time of each run, once it has given the first one's result."""
    import torch

    start, expected, times = output.clone(), None, {}
    for name, run in runs.items():
        output.copy_(start)
        run()
        result = output.float().clone()
        expected = result if expected is None else expected
        margin = 4e-3 * expected.nan_to_num().abs().max().item()
        torch.testing.assert_close(result, expected, rtol=0, atol=margin, equal_nan=True)
        times[name] = microseconds(run)
    return times


def ours(case, tensors, constants):
    """Our runs by name, and the number of warps, which the peers get too."""
    k = case.kernel.compile(*tensors, **constants)
    runs = {"tilepipe": partial(k, *tensors)}
    if architecture(k.target) == "sm_90":
        with suppress(tp.CapacityError, tp.ScheduleError):  # Not every kernel can have a producer.
            split = case.kernel.compile(*tensors, **constants, warp_specialize=True, strict=True)
            runs["warp-specialised"] = partial(split, *tensors)
    return runs, k._program.num_warps


def peers(name, tensors, constants, warps):
    from benchmarks.triton_gallery import PEERS

    return {
        f"Triton ({form})": partial(plan(SimpleNamespace(**constants), *tensors), warps)
        for form, plan in PEERS[name].items()
        if form != "TMA" or has_tma()
    }


def _best(times, names):
    return min(times[name] for name in names)


def time_matmuls(size):
    import torch

    arrays = CASES["matmul"].arguments(1, blocks=1, bm=size, bn=size, bk=size)
    tensors = a, b, c = list(map(on_gpu, arrays))
    rows, best = [], 0
    for tile in TILES:
        try:
            runs, warps = ours(CASES["matmul"], tensors, tile)
        except tp.CapacityError:
            continue
        cublas = {"cuBLAS": partial(torch.matmul, a, b, out=c)}
        times = timings(cublas | runs | peers("matmul", tensors, tile, warps), c)
        ratio = times["cuBLAS"] / _best(times, runs)
        rates = ", ".join(f"{name} {2e-6 * size**3 / time:.0f}" for name, time in times.items())
        rows.append(["{bm}x{bn}x{bk}, depth {depth}".format(**tile), rates, f"{ratio:.2f}"])
        best = max(best, ratio)
    print_table([f"matmul of {size}", "TFLOP/s", "our speed over cuBLAS's"], rows)
    print(f"At best {best:.2f}; the goal on an H100 is {MATMUL_GOAL}.\n")


def time_kernel(name, scale, changes):
    case = CASES[name]
    constants = case.constants(**changes)
    tensors = list(map(on_gpu, case.arguments(**scale, **constants)))
    runs, warps = ours(case, tensors, constants)
    others = peers(name, tensors, constants, warps)
    times = timings(others | runs, tensors[case.output])
    goal = f" (goal {ATTENTION_GOAL})" if name == "flash_attention" else ""
    return [
        name,
        "x".join(map(str, tensors[case.output].shape)),
        ", ".join(f"{name} {time:.1f}" for name, time in times.items()),
        f"{_best(times, others) / _best(times, runs):.2f}{goal}",
    ]


def main():
    if not importlib.util.find_spec("torch"):
        return "nothing was timed: this needs torch, and a GPU"
    import torch
    import triton

    if not torch.cuda.is_available():
        return "nothing was timed: torch finds no GPU"
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}; from median times\n")
    for size in SIZES:
        time_matmuls(size)
    print_table(
        ["kernel", "output", "microseconds", "our speed over the best peer's"],
        (time_kernel(*workload) for workload in WORKLOADS),
    )
    return None


if __name__ == "__main__":
    raise SystemExit(main())
