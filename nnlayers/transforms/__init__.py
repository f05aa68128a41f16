"""Functions of functions: directional derivatives, Jacobians and the gradient check."""
