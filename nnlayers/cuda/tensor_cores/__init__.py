"""Products and convolutions on tensor cores, each with the loop that reads its result."""
