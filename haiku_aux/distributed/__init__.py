"""What aux knows about placing parameters on devices. JAX does the placing."""

from haiku_aux.distributed._replicate import replicate, unreplicate
from haiku_aux.distributed._sharding import fsdp, optimizer_shardings, shardings

__all__ = ["fsdp", "optimizer_shardings", "replicate", "shardings", "unreplicate"]
