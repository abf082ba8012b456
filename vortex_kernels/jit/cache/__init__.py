"""The libraries that have been built, on disk."""
