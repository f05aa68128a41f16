"""nnabla's import paths, and the names kept only for its scripts."""
