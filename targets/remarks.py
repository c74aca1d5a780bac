"""Tells the user that a kernel is slower than it was asked to be."""

from __future__ import annotations

import warnings

from tilepipe.errors import Error, PerformanceWarning


def warn(remark: Error) -> None:
    """At the line of the kernel that it is about."""
    file, line = (remark.place.file, remark.place.line) if remark.place else ("<kernel>", 1)
    warnings.warn_explicit(remark.message, PerformanceWarning, file, line)
