"""Best paths and their spans, on tensors."""
