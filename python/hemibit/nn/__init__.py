"""Quantized weights, and the modules that hold them."""
