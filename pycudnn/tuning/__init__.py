"""Choosing cuDNN's algorithms, and remembering the choices."""
