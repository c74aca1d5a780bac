"""The tuned back end for NVIDIA: Gluon, in which rings, copies and waits are explicit."""
