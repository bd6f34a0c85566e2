"""The matrix, the product, and the choice of kernel."""
