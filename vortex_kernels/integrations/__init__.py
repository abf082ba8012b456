"""Adapters that put the operations where other code expects them."""
