"""Runs plans: binding them to arrays, replaying them, and the caches."""
