"""Counts the instructions in the matmul's main loop, beside Triton's own pipeliner.

    python -m benchmarks.instructions [--peer FILE]

These are counts in compiled code, not speeds. The exit status is 1 if a goal is missed.
"""

import argparse
import runpy

import numpy as np
import triton

from benchmarks import triton_matmul
from benchmarks.configs import CONFIGS, GOAL, TARGETS, print_table
from benchmarks.sass import main_loop
from examples.matmul import matmul


def count(loop):
    return f"{len(loop.instructions)} / {loop.products}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a file with other `gemm` and `gemm_desc` kernels")
    path = parser.parse_args().peer
    peers = runpy.run_path(path) if path else vars(triton_matmul)
    matrix = np.empty((1024, 1024), np.float16)
    rows, holds = [], True
    for arch, target in TARGETS.items():
        for config in CONFIGS:
            ours = main_loop(
                matmul.compile(*[matrix] * 3, target=target, **config.constants).binary
            )
            names = ["gemm", "gemm_desc"] if arch >= 90 else ["gemm"]
            cubins = (triton_matmul.compile_offline(peers[n], arch, config).kernel for n in names)
            theirs = [main_loop(cubin) for cubin in cubins]
            ratios = [ours.cost / loop.cost for loop in theirs]
            opcode = "UTMALDG" if arch >= 90 else "LDGSTS"
            # The goal is against the peer that uses the same copy engine.
            holds &= ratios[-1] <= GOAL and ours.count(opcode) > 0
            holds &= not ours.spills and not ours.synchronous_loads
            compared = [f"{count(loop)} ({ratio:.2f})" for loop, ratio in zip(theirs, ratios)]
            copies = f"{ours.count(opcode)} {opcode}"
            rows.append(
                [
                    f"sm_{arch}",
                    config,
                    count(ours),
                    *[*compared, ""][:2],
                    copies,
                    ours.synchronous_loads,
                    ours.spills,
                ]
            )
    print(f"Triton {triton.__version__}; instructions / MMAs in the main loop (and the ratio)")
    print_table(
        ["arch", "tile", "tilepipe", "Triton", "Triton with TMA", "async copies", "LDG", "spills"],
        rows,
    )
    return 0 if holds else 1


if __name__ == "__main__":
    raise SystemExit(main())
