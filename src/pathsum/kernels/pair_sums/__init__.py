"""The normaliser of the simple RNN-T loss."""
