"""Runs a fused stage on a GPU: one Triton kernel for each pass, over a table of all tensors."""
