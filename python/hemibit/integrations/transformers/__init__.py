"""The transformers integration. Only `hook`, `hub` and `limits` can be imported where it is missing."""
