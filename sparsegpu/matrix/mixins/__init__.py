"""The methods of `CSRArray` that follow SciPy's, by kind. Their work is in `methods`."""
