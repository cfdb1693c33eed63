"""Params and aux on disk."""
