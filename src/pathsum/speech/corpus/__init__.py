"""Aligning a corpus: `sources` lists it, `worker` aligns it, `store` keeps the results, and `run` does all three."""
