"""Times the f16 matmul on this GPU, beside cuBLAS and Triton's own pipeliner.

python -m benchmarks.speed
"""

import importlib.util

from benchmarks.configs import CONFIGS, print_table

SIZES = (2048, 4096, 8192)


def contenders(config, a, b, c):
    import torch
    from triton.tools.tensor_descriptor import TensorDescriptor

    from benchmarks import triton_matmul
    from examples.matmul import matmul

    (bm, bn, bk), size = config.tile, len(a)
    ours = matmul.compile(a, b, c, **config.constants)

    def peer(kernel, left, right):
        launch, options = (
            kernel[size // bm, size // bn],
            {"num_warps": config.warps, "num_stages": config.depth},
        )
        return lambda: launch(left, right, c, size, size, size, bm, bn, bk, **options)

    runs = {
        "tilepipe": lambda: ours(a, b, c),
        "cuBLAS": lambda: torch.matmul(a, b, out=c),
        "Triton": peer(triton_matmul.gemm, a, b),
    }
    if torch.cuda.get_device_capability() >= (9, 0):
        descriptors = (
            TensorDescriptor.from_tensor(a, [bm, bk]),
            TensorDescriptor.from_tensor(b, [bk, bn]),
        )
        runs["Triton with TMA"] = peer(triton_matmul.gemm_desc, *descriptors)
    return runs


def main():
    if not importlib.util.find_spec("torch"):
        return "nothing was timed: this needs torch, and a GPU"
    import torch
    import triton.testing

    if not torch.cuda.is_available():
        return "nothing was timed: torch finds no GPU"
    print(
        f"{torch.cuda.get_device_name()}, Triton {triton.__version__}; TFLOP/s from the median time"
    )
    for config in CONFIGS:
        rows = []
        for size in SIZES:
            a, b, c = torch.randn(3, size, size, device="cuda", dtype=torch.float16)
            expected, runs = a @ b, contenders(config, a, b, c)
            rows.append([size])
            for run in runs.values():
                c.zero_()
                run()
                torch.testing.assert_close(c, expected, rtol=1e-2, atol=0.5)
                # A graph leaves out the time that Python takes to launch.
                milliseconds = triton.testing.do_bench_cudagraph(run, rep=100, return_mode="median")
                rows[-1].append(f"{2 * size**3 / milliseconds / 1e9:.0f}")
        print_table([config, *runs], rows)
    return None


if __name__ == "__main__":
    raise SystemExit(main())
