"""The recursion of RNN-T, multi-blank and TDT."""
