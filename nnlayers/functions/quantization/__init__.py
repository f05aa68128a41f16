"""Quantisers, and layers with quantised weights."""
