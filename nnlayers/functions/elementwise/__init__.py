"""Formulas: arithmetic, logic and activations."""
