"""Softmax, losses and metrics."""
