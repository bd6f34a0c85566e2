"""Windows of adjacent rows that share one list of columns, multiplied on tensor cores."""
