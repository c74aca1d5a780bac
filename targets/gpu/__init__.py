"""What the Gluon and `tl` back ends share: Python emission, Triton's compiler, and launching."""
