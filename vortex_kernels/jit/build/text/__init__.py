"""Reads and rewrites CUDA source as text."""
