"""Building a CTC graph from a language model and a lexicon. Needs the `graph` extra."""
