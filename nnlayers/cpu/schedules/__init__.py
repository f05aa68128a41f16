"""How the CPU runs each kind of kernel."""
