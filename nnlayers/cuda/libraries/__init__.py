"""NVIDIA's libraries, imported only when a plan first needs them."""
