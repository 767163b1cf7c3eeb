"""The Triton kernels. Importing any module of this package imports Triton."""
