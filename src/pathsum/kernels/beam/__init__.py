"""The beam search step."""
