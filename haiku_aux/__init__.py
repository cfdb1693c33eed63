"""Metadata for Haiku parameters, recorded while they are created."""

import haiku_aux._info.catalogue  # noqa: F401  Registers the rules for Haiku's modules.
from haiku_aux import distributed, mup, optim
from haiku_aux._capture.annotate import Context
from haiku_aux._capture.attach import attach
from haiku_aux._checkpoint.codec import from_json, to_json
from haiku_aux._checkpoint.export import export
from haiku_aux._checkpoint.file import load, load_state, save
from haiku_aux._checkpoint.restore import restore
from haiku_aux._dataflow.infer import infer_from_use
from haiku_aux._errors import OrderingError
from haiku_aux._fast.init import fast_init
from haiku_aux._finetune.model import finetune
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.complete import wrap
from haiku_aux._info.describe import describe
from haiku_aux._info.infer import infer, register, tag
from haiku_aux._info.record import Info
from haiku_aux._norms import norms
from haiku_aux._select.masks import mask, retag
from haiku_aux._select.selectors import where
from haiku_aux._summary import summary
from haiku_aux._tree.box import ParamAndAux
from haiku_aux._tree.pack import pack, unpack
from haiku_aux._tree.split import merge, split

__all__ = [
    "Context",
    "Info",
    "OrderingError",
    "ParamAndAux",
    "assert_compatible",
    "attach",
    "describe",
    "distributed",
    "export",
    "fast_init",
    "finetune",
    "from_json",
    "infer",
    "infer_from_use",
    "load",
    "load_state",
    "mask",
    "merge",
    "mup",
    "norms",
    "optim",
    "pack",
    "register",
    "restore",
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
