"""Where scores come from: a model of one of the families here, or a file."""
