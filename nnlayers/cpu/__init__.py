"""The `cpu` extension: C generated for each plan, and the threads that run it."""
