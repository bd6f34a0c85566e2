"""Sparse x sparse products, to a sparse result and to a dense one."""
