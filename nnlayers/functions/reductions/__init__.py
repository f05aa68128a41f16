"""Sums, extremes, norms and running sums."""
