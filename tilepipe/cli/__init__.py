"""The `tilepipe` and `tilepipe-opt` commands."""
