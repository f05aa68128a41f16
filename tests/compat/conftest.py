from nnlayers import compat

compat.install()
