"""Times the `software-pipeline` pass on chains of components, beside TVM's InjectSoftwarePipeline.

    python -m benchmarks.pipeliner [SIZE ...]      # TVM's columns need `pip install apache-tvm`

Each component adds 1 to the buffer of the one before, in 4 stages. Parsing is not timed.
"""

import gc
import importlib.util
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

from benchmarks.configs import print_table

STAGES, TRIPS = 4, 16


def chain(size):
    """Each component's source and target, and its stage."""
    buffers = ["A", *(f"t{n}" for n in range(size - 1)), "C"]
    return buffers, [STAGES * n // size for n in range(size)]


def prepare_tilepipe(size):
    from xdsl.context import Context

    from tilepipe.dialects import parse
    from tilepipe.lowering.passes import SoftwarePipelinePass

    buffers, stages = chain(size)
    outer = f"memref<{TRIPS}xf32>"

    def element(name):
        return f"%{name}[%i] : {outer}" if name in "AC" else f"%{name}[%c0] : memref<1xf32>"

    lines = [f"func.func @main(%A: {outer}, %C: {outer}) {{", "%one = arith.constant 1.0 : f32"]
    lines += [f"%c{n} = arith.constant {n} : index" for n in (0, 1, TRIPS)]
    lines += [f"scf.for %i = %c0 to %c{TRIPS} step %c1 {{"]
    lines += [f"%{name} = memref.alloc() : memref<1xf32>" for name in buffers[1:-1]]
    for source, target in pairwise(buffers):
        lines += ["scf.execute_region {", f"%x = memref.load {element(source)}"]
        lines += ["%y = arith.addf %x, %one : f32", f"memref.store %y, {element(target)}", "}"]
    schedule = f"software_pipeline_stage = {stages}, software_pipeline_order = {[*range(size)]}"
    module = parse("\n".join([*lines, f"}} {{{schedule}}}", "func.return", "}"]))
    copies = [module.clone() for _ in range(repeats(size) - 1)] + [module]
    return lambda: SoftwarePipelinePass().apply(Context(), copies.pop())


def prepare_tvm(size):
    import tvm
    import tvm.script

    buffers, stages = chain(size)
    elements = [f"{name}[i]" if name in "AC" else f"{name}[0]" for name in buffers]
    schedule = {"software_pipeline_stage": stages, "software_pipeline_order": [*range(size)]}
    body = [f'{name} = T.sblock_alloc_buffer((1,), "float32")' for name in buffers[1:-1]]
    body += [f"{target} = {source} + T.float32(1)" for source, target in pairwise(elements)]
    lines = [
        "@T.prim_func(s_tir=True)",
        f'def main(A: T.Buffer(({TRIPS},), "float32"), C: T.Buffer(({TRIPS},), "float32")):',
        f"    for i in T.serial(0, {TRIPS}, annotations={schedule}):",
        "        with T.sblock():",
        *(f"            {line}" for line in body),
    ]
    module = tvm.IRModule({"main": tvm.script.from_source("\n".join(lines))})
    return lambda: tvm.s_tir.transform.InjectSoftwarePipeline()(module)


def repeats(size):
    return max(1, min(9, 3000 // size))


def measure(prepare, size):
    """The best time, and how far the first run raises the process's peak memory."""
    run = prepare(size)
    gc.collect()
    peaks, times = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss], []
    for _ in range(repeats(size)):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    best = min(times)
    return [f"{best * 1e3:,.1f}", f"{best / size * 1e3:.2f}", f"{(peaks[1] - peaks[0]) / 1024:.0f}"]


def main(sizes):
    tools = {"tilepipe": prepare_tilepipe}
    if importlib.util.find_spec("tvm"):
        tools["TVM"] = prepare_tvm
    rows = []
    for size in sizes:
        rows.append([f"{size:,}"])
        for prepare in tools.values():
            with ProcessPoolExecutor(1) as fresh_process:
                rows[-1] += fresh_process.submit(measure, prepare, size).result()
    columns = [column for name in tools for column in (f"{name}, ms", "ms each", "MB")]
    print_table(["components", *columns], rows)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [10, 100, 1000, 10_000])
