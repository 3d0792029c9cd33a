"""Devices, streams, memory, kernel compilation and CUDA graphs."""
