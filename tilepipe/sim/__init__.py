"""Checkers that run on the CPU: `ir` for IR from any stage, `gpu` for emitted source.

Neither uses the pipeliner's analysis, so they cannot share a bug with it.
"""

from tilepipe.sim.ir.interpreter import run

__all__ = ["run"]
