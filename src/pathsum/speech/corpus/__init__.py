"""Aligning a whole corpus: `sources` lists it, `work` aligns it, and `store` keeps the results."""
