"""Writes cce functions as HIVM, the MLIR dialect of Huawei's AscendNPU-IR."""

from tilepipe.targets.cce.hivm.writer import write_hivm

__all__ = ["write_hivm"]
