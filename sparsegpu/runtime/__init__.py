"""Foreign arrays, devices and streams, compiling, and NVIDIA's libraries."""
