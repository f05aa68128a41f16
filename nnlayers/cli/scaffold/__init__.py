"""`nnlayers new-function`: the files of a layer that is to get tuned kernels."""
