"""A pipelined matmul: compiled for an H100, checked against NumPy, and run if there is a GPU."""

import importlib.util

import numpy as np

import tilepipe as tp


@tp.kernel
def matmul(a, b, c, *, bm=128, bn=128, bk=64, depth=3):
    for i, j in tp.grid(tp.cdiv(c.shape[0], bm), tp.cdiv(c.shape[1], bn)):
        acc = tp.zeros((bm, bn), tp.float32)
        for k in tp.pipeline(tp.cdiv(a.shape[1], bk), depth=depth):
            x = tp.load(a, (i * bm, k * bk), (bm, bk))
            y = tp.load(b, (k * bk, j * bn), (bk, bn))
            acc += x @ y
        tp.store(c, (i * bm, j * bn), acc)


def compare(how, got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=2e-3)
    print(f"{how}: matches NumPy (largest difference {abs(got - expected).max():.3f})")


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((300, 520)).astype(np.float16)
    b = rng.standard_normal((520, 264)).astype(np.float16)
    c = np.empty((300, 264), np.float16)
    expected = a.astype(np.float32) @ b.astype(np.float32)

    k = matmul.compile(a, b, c, target="nvidia/nvidia-h100", depth=4)
    print(k.explain())
    k.simulate(a, b, c)
    compare("simulated, with no race", c, expected)

    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            x, y = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
            z = torch.empty(c.shape, dtype=torch.float16, device="cuda")
            matmul(x, y, z)
            compare(f"run on {torch.cuda.get_device_name()}", z.cpu().numpy(), expected)


if __name__ == "__main__":
    main()
