"""Scalar expressions and loops: their derivatives, and their rendering as NumPy, C and CUDA."""
