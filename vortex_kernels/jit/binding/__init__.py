"""Calls from Python into a loaded library."""
