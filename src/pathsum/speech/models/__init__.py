"""Where emissions come from: a model, or a file."""
