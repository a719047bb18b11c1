"""The pruned recipe's ranges of positions: choosing them, and naming their nodes."""
