"""Each operation of the forward pass: a PyTorch reference, a Triton kernel and a CPU fast path."""
