"""Sums and extremes along the rows, along the columns, or over a whole matrix."""
