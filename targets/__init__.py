"""Descriptions of chips, and the back ends that emit code for them."""
