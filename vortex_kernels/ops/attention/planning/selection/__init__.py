"""Chooses among precisions, tilings, and our kernels or torch's."""
