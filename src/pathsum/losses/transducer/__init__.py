"""The transducer losses: one operator and one recursion, with three sources of arc weights."""
