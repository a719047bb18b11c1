"""Greedy and beam search for transducers."""
