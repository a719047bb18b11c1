"""Shallow fusion: what a language model, a lexicon and boosted phrases add to a hypothesis for each token."""
