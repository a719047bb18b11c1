"""Sums and maxima over the paths of any acceptor."""
