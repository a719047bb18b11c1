"""The fused joiner: its lists of nodes, its hidden rows, and on a GPU its product in half precision."""
