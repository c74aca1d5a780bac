"""Writes cce functions as HIVM, the MLIR dialect of Huawei's AscendNPU-IR."""

from tilepipe.targets.cce.hivm.writer import write_hivm, write_hivm_with_places

__all__ = ["write_hivm", "write_hivm_with_places"]
