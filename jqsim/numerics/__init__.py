"""Exact integer arithmetic in 32-bit words, and the straight-through estimator that makes it trainable."""
