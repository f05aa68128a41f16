"""Making arrays, and moving their elements to fixed places."""
