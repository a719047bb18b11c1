"""Losses: checks, autograd and reductions around the kernels."""
