"""Runs the GPU tests, then times the matmul beside cuBLAS and the gallery beside Triton.

    python benchmarks/gpu.py            # needs torch and Triton; tilepipe need not be installed
    python benchmarks/gpu.py --fetch    # beforehand, for a GPU machine with no network

`--fetch` downloads the other dependencies into wheels/, from where a later run unpacks them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "wheels"
SECONDS = 570
GPU_TESTS = [
    "tests/targets/test_real_driver.py",
    "tests/devices/test_cuda.py",
    "tests/importing/test_torch.py",
    "tests/kernels/test_gpu.py",
]


def fetch():
    download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "-d", WHEELS]
    subprocess.run([*download, "xdsl>=0.75,<0.76", "pytest"], check=True)
    for version in ("3.11", "3.12", "3.13"):
        platforms = ["--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]
        # This release works with NumPy 1 and 2 alike.
        subprocess.run(
            [*download, "--no-deps", f"--python-version={version}", *platforms, "ml_dtypes==0.5.*"],
            check=True,
        )
    print(f"{len(list(WHEELS.iterdir()))} wheels are in {WHEELS}")


def unpack(folder):
    tag = "-cp{}{}-".format(*sys.version_info)
    for wheel in WHEELS.glob("*.whl"):
        if wheel.name.endswith("-none-any.whl") or tag in wheel.name:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fetch", action="store_true")
    if parser.parse_args().fetch:
        return fetch()
    deadline, status = time.monotonic() + SECONDS, 0
    with tempfile.TemporaryDirectory() as folder:
        unpack(folder)
        path = filter(None, [str(ROOT), folder, os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        steps = [(["pytest", "-q", "-m", "gpu", *GPU_TESTS], 0.6), (["benchmarks.speed"], 1.0)]
        for arguments, share in steps:
            limit = share * (deadline - time.monotonic())
            try:
                command = [sys.executable, "-m", *arguments]
                status |= (
                    subprocess.run(command, cwd=ROOT, env=environment, timeout=limit).returncode
                    != 0
                )
            except subprocess.TimeoutExpired:
                print(f"{arguments[0]} was stopped after {limit:.0f} s")
                status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
