"""The first and the last stage of the simple RNN-T loss, whose logits are sums of two rows."""
