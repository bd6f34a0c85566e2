"""The general parts behind the methods of a matrix: maps, filters, merges, reductions, stacks and products."""
