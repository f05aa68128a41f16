"""The kernel IR: expressions, their derivatives, reducers and kernels; evaluation and emission."""
