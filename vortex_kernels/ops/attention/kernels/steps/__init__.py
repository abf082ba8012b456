"""The small kernels around an attention launch, as steps."""
