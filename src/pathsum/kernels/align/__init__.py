"""CTC forced alignment."""
