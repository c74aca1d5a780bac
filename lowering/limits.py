"""The sizes past which the pipeliner refuses a loop at once instead of running out of time."""

MAX_STAGE = 64
MAX_COMPONENTS = 50_000
MAX_NESTING = 8
"""Pipelined loops inside each other."""
MAX_EXPANDED_OPS = 2_000_000
"""Ops in one loop's prologue, body and epilogue together."""
MAX_COMPARISONS = 500_000
"""Pairs of distinct, possibly overlapping accesses in one loop."""
