"""Reductions and selection along a vocabulary."""
