"""Records aux while Haiku creates parameters. Nothing here knows of `Info`."""
