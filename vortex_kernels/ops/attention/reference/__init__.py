"""Attention in plain PyTorch: what CPU tensors run, and what has no kernel yet."""
