"""The cross entropy over a large vocabulary, without its fp32 logits."""
