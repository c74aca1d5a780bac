"""Times a cold compile to cubin beside Triton's own, and measures start-up and memory.

    python -m benchmarks.compile_time [--peer FILE] [--runs N]

Every figure comes from a new process with empty caches, and is the best of the runs.
"""

import argparse
import os
import subprocess
import sys
import tempfile

from benchmarks.configs import CONFIGS, TARGETS, print_table

# Each compiles twice. The first time includes every import; the second is of another kernel.
OURS = """
import numpy
from examples.matmul import matmul
def build(arch, config):
    matrix = numpy.empty((1024, 1024), numpy.float16)
    matmul.compile(matrix, matrix, matrix, target=TARGETS[arch], **config.constants)
"""
THEIRS = """
import runpy
from benchmarks import triton_matmul
peers = runpy.run_path({peer!r}) if {peer!r} else vars(triton_matmul)
def build(arch, config):
    triton_matmul.compile_offline(peers["gemm"], arch, config)
"""
TIMED = """
import time
from benchmarks.configs import CONFIGS, TARGETS
start = time.perf_counter()
{setup}
build({arch}, CONFIGS[{first}])
middle = time.perf_counter()
build({arch}, CONFIGS[1 - {first}])
print(middle - start, time.perf_counter() - middle)
"""
IMPORT = "import time; t = time.perf_counter(); import tilepipe; print(time.perf_counter() - t)"
MAIN_JOB = """
import resource, examples.matmul
examples.matmul.main()
both = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
print(sum(resource.getrusage(who).ru_maxrss for who in both))
"""


def figures(code, cache):
    """The numbers on the last line that `code` prints."""
    environment = os.environ | {"TILEPIPE_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, check=True, stdout=subprocess.PIPE, text=True
    )
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


def cold(code):
    with tempfile.TemporaryDirectory() as cache:
        return figures(code, cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default="", help="a file with another `gemm` kernel")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    runs, rows = range(options.runs), []
    setups = [OURS, THEIRS.format(peer=options.peer)]
    for arch in TARGETS:
        best = {}
        for first in (0, 1):
            codes = [TIMED.format(setup=setup, arch=arch, first=first) for setup in setups]
            samples = [[cold(code) for code in codes] for _ in runs]
            for column, index in enumerate((first, 1 - first)):
                best[index, column] = [min(run[side][column] for run in samples) for side in (0, 1)]
        for index, config in enumerate(CONFIGS):
            pairs = (best[index, column] for column in (0, 1))
            rows.append(
                [f"sm_{arch}", config, *(f"{a:.2f} / {b:.2f} = {a / b:.2f}" for a, b in pairs)]
            )
    print("seconds: tilepipe / Triton = ratio")
    print_table(["arch", "tile", "first kernel, with imports", "a later kernel"], rows)

    with tempfile.TemporaryDirectory() as cache:
        code = TIMED.format(setup=OURS, arch=90, first=0)
        repeats = [figures(code, cache) for _ in range(options.runs + 1)][1:]
    print(
        "from the disk cache: {:.2f} s with imports, {:.3f} s later".format(
            *map(min, zip(*repeats))
        )
    )
    print(f"import tilepipe: {min(cold(IMPORT)[0] for _ in runs):.2f} s")
    print(f"the main job's peak memory, with ptxas: {cold(MAIN_JOB)[0] / 1024:.0f} MB")


if __name__ == "__main__":
    main()
