"""The fused joiner's hidden rows."""
