"""Back-off n-gram models: looking words up, and on the host, parsing, counting and building."""
