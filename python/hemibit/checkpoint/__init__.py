"""Checkpoints: hemibit's own, which docs/formats.md describes, and those of other tools."""
