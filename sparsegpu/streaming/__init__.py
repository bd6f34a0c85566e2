"""A matrix that stays in host memory or in a file."""
