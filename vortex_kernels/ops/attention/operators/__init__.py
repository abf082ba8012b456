"""Attention as torch operators, for torch.compile and whatever else traces."""
