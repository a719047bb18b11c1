"""CTC alignment of lines that may be skipped."""
