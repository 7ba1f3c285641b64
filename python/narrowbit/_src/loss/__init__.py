"""The cross-entropy of a projection, without its logits."""
