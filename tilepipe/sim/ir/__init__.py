"""Runs IR from any stage on NumPy, and reports races, unwritten reads and work left in flight."""
