"""`init` without the forward pass."""
