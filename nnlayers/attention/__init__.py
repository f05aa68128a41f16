"""Fused attention: one primitive, and the pass that finds it in the user's program."""
