"""Selecting elements by index, by mask or by rank."""
