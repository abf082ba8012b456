"""Attention on a cache of pages, and writing to one."""
