"""Greedy and beam search for RNN-T, multi-blank and TDT."""
