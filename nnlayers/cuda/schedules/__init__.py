"""How the GPU runs each kind of kernel."""
