"""Metadata for Haiku parameters, recorded while they are created."""

import haiku_aux._info.catalogue  # noqa: F401  Registers the rules for Haiku's modules.
from haiku_aux import distributed, mup, optim
from haiku_aux._core.attach import attach
from haiku_aux._core.box import ParamAndAux
from haiku_aux._core.errors import OrderingError
from haiku_aux._core.pack import pack, unpack
from haiku_aux._core.site import Context
from haiku_aux._core.tree import merge, split
from haiku_aux._fast.init import fast_init
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.describe import describe
from haiku_aux._info.infer import infer, register, tag
from haiku_aux._info.record import Info
from haiku_aux._info.select import mask, retag, where
from haiku_aux._info.summary import summary
from haiku_aux._info.use import infer_from_use
from haiku_aux._info.wrap import wrap
from haiku_aux._storage.codec import from_json, to_json
from haiku_aux._storage.file import load, save

__all__ = [
    "Context",
    "Info",
    "OrderingError",
    "ParamAndAux",
    "assert_compatible",
    "attach",
    "describe",
    "distributed",
    "fast_init",
    "from_json",
    "infer",
    "infer_from_use",
    "load",
    "mask",
    "merge",
    "mup",
    "optim",
    "pack",
    "register",
    "retag",
    "save",
    "split",
    "summary",
    "tag",
    "to_json",
    "unpack",
    "where",
    "wrap",
]
