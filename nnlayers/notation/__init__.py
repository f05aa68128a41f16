"""Layers written as text or index notation: parsing, bounds, the builder and YAML."""
