"""Reads what each parameter is from how `apply` uses it."""
