"""hemibit inside other libraries."""
