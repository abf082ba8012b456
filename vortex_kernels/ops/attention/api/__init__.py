"""The public functions, and in backend.py what integrations may use beside them."""
