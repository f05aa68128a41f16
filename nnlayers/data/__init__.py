"""Data sets and iterators."""
