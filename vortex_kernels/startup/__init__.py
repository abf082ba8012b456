"""What runs as Python starts under `vortex-kernels run`. None of it may import torch."""
