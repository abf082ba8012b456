"""From a source and its constants to a shared library."""
