"""Our own file: params, aux and state in one safetensors file, with checksums."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from haiku_aux._checkpoint import arrays, codec
from haiku_aux._checkpoint.arrays import Unreadable, Unsavable
from haiku_aux._checkpoint.safetensors_file import (
    PathLike,
    as_path,
    open_safetensors,
    write_atomically,
)
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.lookup import with_dtype
from haiku_aux._tree.paths import DictTree, Tree, map_paths

_HEADER_CHECKSUM = f"{codec.FORMAT}_checksum"
_HEADER_LIMIT = 10**8
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = ["bfloat16", "float16", "float32", "float64", "complex64"]
_DTYPES = frozenset(map(np.dtype, ["bool", *_INTEGERS, *_FLOATS]))
_DAMAGED = "Copy it again, or use an earlier checkpoint"


def _text_checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _tensor_checksum(tensor: np.ndarray) -> str:
    """Covers the dtype and the shape too, which safetensors keeps outside our document."""
    checksum = xxhash.xxh3_64(f"{arrays.dtype_name(tensor.dtype)} {list(tensor.shape)}".encode())
    checksum.update(tensor.reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def save(path: PathLike, params: Tree, aux: Tree, *, state: Tree | None = None) -> None:
    """Writes one safetensors file, with the aux as JSON in its metadata.

    The file appears whole or not at all: a save that fails or is killed leaves the old one. Each
    `Info` is saved with the dtype that its parameter has now.

    Args:
        path: the file.
        params: the parameters.
        aux: their aux.
        state: the model's state, such as BatchNorm's statistics, for `load_state`.

    Raises:
        TypeError: naming the parameter, before anything is written, for a value that could not
            come back as it is.
        OSError: if the disk is full, or the file cannot be written for another reason.
    """
    assert_compatible(params, aux, dtypes=False)
    tensors: dict[str, np.ndarray] = {}

    def add_tensor(path: str, param: object) -> tuple[str, str]:
        name = path.encode(errors="replace").decode()
        while name in tensors:  # {"a/b": {"c": ...}} and {"a": {"b/c": ...}} spell alike.
            name += "'"
        tensors[name] = _as_tensor(path, param)
        return name, arrays.kind_of(param)

    more: dict[str, object] = {"params": map_paths(add_tensor, params)}
    writer = codec.Writer(tensors)
    recast_aux = map_paths(lambda _, value, param: with_dtype(value, param.dtype), aux, params)
    encoded_aux = writer.tree(recast_aux, "aux")
    if state is not None:
        more["state"] = writer.tree(state, "state")
    checksums = {name: _tensor_checksum(tensor) for name, tensor in tensors.items()}
    document = writer.document(encoded_aux, **more, checksums=checksums)
    if len(document) > _HEADER_LIMIT:
        raise ValueError(
            "This aux is over the 100 MB that safetensors allows in a header. Keep long lists and "
            "texts as NumPy arrays, which are stored outside it."
        )
    metadata = {codec.FORMAT: document, _HEADER_CHECKSUM: _text_checksum(document)}
    write_atomically(path, tensors, metadata)


def _as_tensor(path: str, param: object) -> np.ndarray:
    try:
        array = arrays.on_host(param)
        if array.dtype not in _DTYPES:
            raise Unsavable(f"safetensors cannot return {array.dtype}. Cast it with `astype`")
    except Unsavable as error:
        raise TypeError(f"Cannot save the parameter {path!r}: {error}.") from None
    return array


def is_own_file(stored: Any) -> bool:
    """Whether `save` wrote this open safetensors file."""
    return bool({codec.FORMAT, _HEADER_CHECKSUM} & set(stored.metadata() or ()))


class OwnFile:
    """An open file that `save` wrote. Whatever is read from it is checked."""

    def __init__(self, stored: Any) -> None:
        if not is_own_file(stored):
            raise Unreadable(
                "it is a safetensors file that `hka.save` did not write, and has no aux. "
                "Read it with `hka.restore`"
            )
        metadata = stored.metadata()
        self._stored = stored
        text = metadata[codec.FORMAT]
        self._reader = codec.Reader(text, self.tensor)
        self._document = self._reader.document
        has_checksums = self._document["version"] > 1 or _HEADER_CHECKSUM in metadata
        if has_checksums and metadata.get(_HEADER_CHECKSUM) != _text_checksum(text):
            raise Unreadable(f"it is damaged, as its header fails its checksum. {_DAMAGED}")
        self._checksums = self._document["checksums"] if has_checksums else None
        missing = {*(self._checksums or ()), *self._param_tensors()}.difference(stored.keys())
        if missing:
            raise Unreadable(
                f"it is damaged, as the tensor {min(missing)!r} is missing. {_DAMAGED}"
            )

    def _param_tensors(self) -> Iterator[str]:
        return (name for bundle in self.index.values() for name, _ in bundle.values())

    def tensor(self, name: str) -> np.ndarray:
        """The tensor of this name."""
        tensor = self._stored.get_tensor(name)
        if self._checksums is not None and self._checksums[name] != _tensor_checksum(tensor):
            raise Unreadable(f"it is damaged, as {name!r} fails its checksum. {_DAMAGED}")
        return tensor

    @property
    def index(self) -> Tree:
        """For each parameter, the name of its tensor and the kind of array that it was."""
        return self._document["params"]

    @functools.cached_property
    def aux(self) -> DictTree:
        return self._reader.tree("aux")

    def state(self) -> DictTree | None:
        """The model's state, if any was saved."""
        return self._reader.tree("state") if "state" in self._document else None


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[OwnFile]:
    with codec.reading(repr(os.fspath(path))), open_safetensors(as_path(path)) as stored:
        yield OwnFile(stored)


def load(path: PathLike) -> tuple[DictTree, DictTree]:
    """The `(params, aux)` that `save` wrote. Nothing is unpickled or imported.

    Raises:
        ValueError: naming the cause, for a file that is damaged, truncated, foreign or newer.
    """
    with _opened(path) as file:

        def read(_: str, entry: tuple[str, str]) -> object:
            name, kind = entry
            return arrays.as_kind(file.tensor(name), kind)

        params = map_paths(read, file.index)
        assert_compatible(params, file.aux, dtypes=False)
        return params, file.aux


def load_state(path: PathLike) -> DictTree:
    """The `state` that `save` was given. It reads no parameter.

    Raises:
        ValueError: as `load` does, and if the file was saved without state.
    """
    with _opened(path) as file:
        state = file.state()
        if state is None:
            raise Unreadable("it holds no state. Save with `hka.save(..., state=state)`")
        return state
