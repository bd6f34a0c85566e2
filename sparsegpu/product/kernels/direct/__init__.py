"""Kernels that read CSR as it is, each for one kind of problem."""
