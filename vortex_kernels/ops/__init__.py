"""The operations: each checks its arguments, chooses constants, allocates and launches."""
