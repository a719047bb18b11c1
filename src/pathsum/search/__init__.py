"""Reductions and selections over scores."""
