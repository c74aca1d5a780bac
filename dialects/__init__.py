"""tilepipe's IR: the `pipe`, `tile` and `vdev` dialects, and helpers to build and verify it."""
