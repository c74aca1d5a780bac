"""The portable back end: plain Triton, for NVIDIA and AMD."""
