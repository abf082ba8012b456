"""Score and mask functions: from Python to CUDA, and the calls that take them."""
