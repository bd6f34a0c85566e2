"""The dense part of a matrix as 2:4 sparse tiles, on Hopper's tensor cores."""
