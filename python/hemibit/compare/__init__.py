"""The work of `hemibit compare`: a model's size, quality and speed under each recipe."""
