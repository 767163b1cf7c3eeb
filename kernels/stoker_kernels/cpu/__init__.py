"""The CPU fast path: C kernels, compiled for this processor on first use."""
