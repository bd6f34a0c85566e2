"""Dense tensors: transposes, elementwise calls, reductions and contractions, and moves between devices."""
