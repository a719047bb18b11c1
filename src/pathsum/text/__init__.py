"""Vocabularies, symbol tables and language models: what the aligner, the searches and the graphs share."""
