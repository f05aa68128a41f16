"""Random numbers, dropout and noise."""
