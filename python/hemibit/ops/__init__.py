"""The native operators, with their shape functions and derivatives."""
