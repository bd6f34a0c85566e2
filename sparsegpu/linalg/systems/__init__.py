"""Linear systems, by conjugate gradients."""
