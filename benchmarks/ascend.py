"""Modelled cycles on one Ascend 910B core: tilepipe's flags beside those of Huawei's two passes.

    python -m benchmarks.ascend

Each pass gets tilepipe's program with its flags and barriers removed, and what it returns runs in
the same simulator. Nothing here is measured on an NPU. The passes need `pip install ascendnpu-ir`.
"""

import importlib.util
import re
import subprocess
from pathlib import Path

import numpy as np

import tilepipe as tp
from tilepipe import kernels
from tilepipe.sim.cce import simulate

TARGET = "huawei/ascend-910b"
PASSES = ("--hivm-inject-sync", "--hivm-graph-sync-solver")


def huawei_folder():
    spec = importlib.util.find_spec("ascendnpuir")
    return spec and Path(spec.submodule_search_locations[0])


def bishengir_opt(source, *flags):
    command = [huawei_folder() / "bin" / "bishengir-opt", *flags]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"bishengir-opt refused this source:\n{done.stderr[:2000]}")
    return done.stdout


def without_flags(source):
    """Those between cores stay: Huawei has other passes for them."""
    lines = re.sub(r" sync_related_args\(.*\)", "", source).splitlines()
    return "\n".join(x for x in lines if not re.search("set_flag|wait_flag|pipe_barrier", x))


@tp.kernel
def add(a, b, c, *, tile=2048, depth=2):
    for i in tp.grid(c.shape[0]):
        for k in tp.pipeline(0, c.shape[1], tile, depth=depth):
            tp.store(c, (i, k), tp.load(a, (i, k), tile) + tp.load(b, (i, k), tile))


@tp.kernel
def threaded_add(a, b, c, *, tile=2048, threads=2):
    for k, i in tp.grid(tp.cdiv(c.shape[1], tile), c.shape[0], virtual_threads=threads):
        at = (i, k * tile)
        tp.store(c, at, tp.load(a, at, tile) + tp.load(b, at, tile))


@tp.kernel
def threaded_matmul(a, b, c, *, bm=128, bn=128, bk=256, threads=2):
    for i, j in tp.grid(tp.cdiv(c.shape[0], bm), tp.cdiv(c.shape[1], bn), virtual_threads=threads):
        acc = tp.zeros((bm, bn), tp.float32)
        for k in range(0, a.shape[1], bk):
            acc += tp.load(a, (i * bm, k), (bm, bk)) @ tp.load(b, (k, j * bn), (bk, bn))
        tp.store(c, (i * bm, j * bn), acc)


def _random(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def cases():
    """Each has a name, a kernel, its arrays, its constants, and a schedule to compare with 1."""
    rows = _random(np.float32, *[(2, 2048 * 48)] * 3)
    matrices = _random(np.float16, (128, 8192), (8192, 256), (128, 256))
    heads = _random(np.float16, *((1, 1, length, 64) for length in (128, 2048, 2048, 128)))
    yield "add, f32", add, rows, {}, ("depth", 2)
    yield "add, f32", threaded_add, rows, {}, ("threads", 2)
    yield "matmul, 128x128x256", kernels.matmul, matrices, {"bk": 256}, ("depth", 2)
    yield "matmul, 128x128x256", threaded_matmul, matrices, {}, ("threads", 2)
    yield "matmul, 128x128x64", kernels.matmul, matrices, {}, ("depth", 2)
    yield "softmax, f32", kernels.softmax, _random(np.float32, *[(4, 32768)] * 2), {}, ("depth", 2)
    yield "flash attention", kernels.flash_attention, heads, {}, ("depth", 3)


def run(source, arrays, **options):
    """On one core, and on copies. Gives the run and the arrays after it."""
    copies = {str(index): array.copy() for index, array in enumerate(arrays)}
    return simulate(source, copies, **options), list(copies.values())


def peer_cycles(source, arrays, expected, flag):
    """Huawei's passes may set a flag again before its wait is known to be over; that is allowed."""
    theirs = bishengir_opt(without_flags(source), flag)
    result, outputs = run(theirs, arrays, tolerate_early_sets=True)
    for output, wanted in zip(outputs, expected):
        np.testing.assert_array_equal(output, wanted)
    return result.cycles


def main():
    print(
        "| Kernel | Schedule | Cycles | Busiest pipe | Speed-up | inject-sync | graph-sync-solver |"
    )
    print("|---|---|--:|---|--:|--:|--:|")
    for name, kernel, arrays, constants, (knob, deepest) in cases():
        plain = None
        for count in (1, deepest):
            source = kernel.compile(*arrays, target=TARGET, **constants, **{knob: count}).source
            ours, outputs = run(source, arrays)
            plain = plain or ours.cycles
            pipe, share = max(ours.utilisation.items(), key=lambda item: item[1])
            cells = [name, f"{knob} {count}", f"{ours.cycles:,}", f"{pipe} {share:.0%}"]
            cells.append(f"{plain / ours.cycles:.2f}")
            for flag in PASSES:
                try:
                    cycles = huawei_folder() and peer_cycles(source, arrays, outputs, flag)
                    cells.append(f"{cycles:,}" if cycles else "not installed")
                except tp.RaceError as error:
                    cells.append(re.search(r"race|deadlock|left set|$", str(error))[0] or "fault")
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
