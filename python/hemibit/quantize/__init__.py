"""Converting a model: choosing its layers, fusing its blocks, and the report."""
