"""tilepipe's IR: the `pipe`, `tile` and `vdev` dialects, and helpers to build and verify it."""

from tilepipe.dialects.parsing import parse
from tilepipe.dialects.verification import verify

__all__ = ["parse", "verify"]
