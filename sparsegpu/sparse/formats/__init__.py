"""The ways to run `C = alpha * S @ D + beta * C` on the GPU, each with its kernels beside it."""
