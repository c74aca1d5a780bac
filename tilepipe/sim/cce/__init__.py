"""Runs HIVM text on a model of the Ascend 910B: a queue for each pipe, and memories of bytes.

It reads the emitted text and knows nothing of the passes, so it cannot share a bug with them.
"""

from tilepipe.sim.cce.chip import Run, simulate

__all__ = ["Run", "simulate"]
