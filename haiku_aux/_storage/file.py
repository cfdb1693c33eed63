"""Params and aux in one safetensors file."""

import os
import pathlib
import shutil
import tempfile
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from haiku_aux._core import collector
from haiku_aux._core.tree import NewTree, Tree
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._storage import codec

_HEADER_LIMIT = 10**8
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = ["bfloat16", "float16", "float32", "float64", "complex64"]
_DTYPES = frozenset(map(np.dtype, ["bool", *_INTEGERS, *_FLOATS]))


@collector.paused()
def save(path: str | os.PathLike[str], params: Tree, aux: Tree) -> None:
    """Writes one safetensors file, with the aux as JSON in its metadata.

    The file appears whole or not at all: a save that fails or is killed leaves the old one.

    Raises:
        TypeError: naming the parameter, before anything is written, for a value that could not
            come back as it is.
    """
    assert_compatible(params, aux, dtypes=False)
    tensors: dict[str, np.ndarray] = {}
    index: NewTree = {}
    for module, bundle in params.items():
        index[module] = {}
        for name, param in bundle.items():
            key = f"{module}/{name}".encode(errors="replace").decode()
            while key in tensors:  # {"a/b": {"c": ...}} and {"a": {"b/c": ...}} spell alike.
                key += "'"
            tensors[key] = _tensor(key, param)
            index[module][name] = key, codec.kind_of(param)
    metadata = {codec.FORMAT: codec.Writer(tensors).document(aux, params=index)}

    if len(metadata[codec.FORMAT]) > _HEADER_LIMIT:
        raise ValueError(
            "This aux is over the 100 MB that safetensors allows in a header. Keep long lists and "
            "texts as NumPy arrays, which are stored outside it."
        )

    target = pathlib.Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise OSError(
            f"Cannot save to {os.fspath(path)!r}: give a file's name in a folder that exists."
        )
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        draft, fresh = pathlib.Path(folder, "draft"), pathlib.Path(folder, "fresh")
        safetensors.numpy.save_file(tensors, draft, metadata)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        fresh.touch()  # safetensors makes its files private, whatever the umask says.
        shutil.copymode(target if target.exists() else fresh, draft)
        draft.replace(target)


def _tensor(path: str, param: Any) -> np.ndarray:
    try:
        array = codec.on_host(param)
        if array.dtype not in _DTYPES:
            raise codec.Unsavable(f"safetensors cannot return {array.dtype}. Cast it with `astype`")
    except codec.Unsavable as error:
        raise TypeError(f"Cannot save the parameter {path!r}: {error}.") from None
    return array


@collector.paused()
def load(path: str | os.PathLike[str]) -> tuple[NewTree, NewTree]:
    """The `(params, aux)` that `save` wrote. Nothing is unpickled or imported.

    Raises:
        ValueError: naming the cause, for a file that is truncated, foreign or newer.
    """
    with open(path, "rb") as file, codec.reading(repr(os.fspath(path))):
        try:
            with safetensors.safe_open(path, framework="numpy") as stored:
                if codec.FORMAT not in (metadata := stored.metadata() or {}):
                    raise codec.Unreadable(
                        "it is a safetensors file that `hka.save` did not write, and has no aux. "
                        "Read it with `safetensors.numpy.load_file`"
                    )
                reader = codec.Reader(metadata[codec.FORMAT], stored.get_tensor)
                params = {
                    m: {
                        n: codec.as_kind(stored.get_tensor(key), kind)
                        for n, (key, kind) in b.items()
                    }
                    for m, b in reader.document["params"].items()
                }
                return params, reader.aux()
        except safetensors.SafetensorError as error:
            raise codec.Unreadable(f"{_diagnosis(file.read(64))} ({error})") from None


def _diagnosis(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`"
    if start[8:10] == b'{"' or len(start) < 10:
        return "it is truncated or damaged. Copy it again, or use an earlier checkpoint"
    return "it is not a safetensors file. Read it with the tool that wrote it"
