"""Hardware probes. Their public names are in vortex_kernels/probes.py."""
