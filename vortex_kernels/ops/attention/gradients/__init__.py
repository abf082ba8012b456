"""The backward pass of exact attention, and its link to autograd."""
