"""`Info`, the standard record of a parameter, and the rules that fill it in."""
