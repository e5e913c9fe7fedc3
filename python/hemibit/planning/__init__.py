"""Choosing a recipe for each layer.

`plan` is only the result and its file, which `quantize_` reads, so it imports none of the other modules here.
"""
