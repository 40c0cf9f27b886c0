"""What the routines for fused attention share, on CPUs and GPUs."""
