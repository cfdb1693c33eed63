"""Whatever `restore` reads from, as named tensors whose shapes are known before they are read."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from haiku_aux._checkpoint import codec
from haiku_aux._checkpoint.arrays import Unreadable
from haiku_aux._checkpoint.file import OwnFile, is_own_file
from haiku_aux._checkpoint.safetensors_file import (
    PICKLE_ADVICE,
    PathLike,
    as_path,
    diagnose,
    open_safetensors,
)
from haiku_aux._errors import listing
from haiku_aux._info.lookup import find_info
from haiku_aux._info.record import Info
from haiku_aux._tree.box import ParamAndAux, unbox
from haiku_aux._tree.paths import Key, by_key, check_two_levels

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")


class Tensor(NamedTuple):
    """One array of a source."""

    shape: tuple[int, ...]
    dtype: np.dtype | str  # The file's own name for it, if NumPy cannot hold it.
    read: Callable[[], Any]
    info: Info | None = None


@dataclasses.dataclass
class Source:
    """Tensors by name."""

    is_haikus: bool = False  # Whether its weights are known to lie as Haiku stores them.
    is_read_anew: bool = True  # False if the caller owns its arrays, and may yet change them.
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    state_keys: dict[str, Key] = dataclasses.field(default_factory=dict)  # Of those that are state.

    def add(self, name: str, tensor: Tensor) -> None:
        """AlphaFold's files, and others like them, join a module and a name with `//`."""
        name = name.replace("//", "/")
        if name in self.tensors:
            raise Unreadable(f"it has two tensors named {name!r}")
        self.tensors[name] = tensor


@contextlib.contextmanager
def open_source(source: PathLike | Mapping[str, Any]) -> Iterator[Source]:
    """The source, with its files open for the length of the block."""
    if isinstance(source, Mapping):
        yield _from_mapping(source)
        return
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "`source` must be a path, Haiku params or a mapping of names to arrays, not a "
            f"{type(source).__name__}. From `hka.load`, pass `hka.merge(params, aux)`."
        )
    with contextlib.ExitStack() as files:
        with codec.reading(repr(os.fspath(source))):
            opened = _from_path(as_path(source), files)
        yield opened


def _in_memory(value: Any, info: Info | None = None) -> Tensor:
    if isinstance(getattr(value, "dtype", None), np.dtype):
        return Tensor(tuple(value.shape), value.dtype, lambda: value, info)
    return Tensor((), f"{type(value).__module__}.{type(value).__name__}", lambda: value)


def _from_mapping(mapping: Mapping[str, Any]) -> Source:
    if not any(isinstance(value, Mapping) for value in mapping.values()):
        source = Source(is_read_anew=False)
        for name, value in mapping.items():
            source.add(name, _in_memory(value))
        return source
    check_two_levels(mapping, "source")
    source = Source(is_haikus=True, is_read_anew=False)
    for key, leaf in by_key(mapping).items():
        path = "/".join(key)
        info = find_info(path, leaf.aux) if isinstance(leaf, ParamAndAux) else None
        source.add(path, _in_memory(unbox(leaf), info))
    return source


def _from_path(path: pathlib.Path, files: contextlib.ExitStack) -> Source:
    if path.is_dir():
        path = _weights_in(path)
    cause = diagnose(path)
    if cause:
        raise Unreadable(cause)
    if path.suffix == ".json":
        return _from_index(path, files)
    if path.suffix == ".npz":
        return _from_npz(path, files)
    stored = files.enter_context(open_safetensors(path))
    if is_own_file(stored):
        return _from_own_file(OwnFile(stored), stored, path)
    source = Source()
    for name in stored.keys():  # noqa: SIM118  It is no dict.
        source.add(name, _stored_tensor(stored, name, stored.get_tensor, path))
    return source


def _weights_in(folder: pathlib.Path) -> pathlib.Path:
    for pattern in ("*.safetensors.index.json", "model.safetensors", "*.safetensors", "*.npz"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            names = listing(path.name for path in found)
            raise Unreadable(f"the folder holds {names}, and no index of them. Pass one file")
    pickles = sorted(path.name for path in folder.iterdir() if path.suffix in _PICKLE_SUFFIXES)
    if pickles:
        raise Unreadable(f"the folder holds only {pickles[0]}, and {PICKLE_ADVICE}")
    raise Unreadable("the folder holds no safetensors file, no index of such files, and no .npz")


def _naming_file(path: pathlib.Path, read: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    def read_or_explain() -> np.ndarray:
        with codec.reading(repr(str(path))):
            return read()

    return read_or_explain


def _stored_tensor(
    stored: Any, name: str, read: Callable[[str], np.ndarray], path: pathlib.Path
) -> Tensor:
    header = stored.get_slice(name)
    code = header.get_dtype()
    dtype = np.dtype(_SAFETENSORS_DTYPES[code]) if code in _SAFETENSORS_DTYPES else code
    return Tensor(
        tuple(header.get_shape()), dtype, _naming_file(path, functools.partial(read, name))
    )


def _from_own_file(file: OwnFile, stored: Any, path: pathlib.Path) -> Source:
    source = Source(is_haikus=True)
    for (module, name), (tensor_name, _) in by_key(file.index).items():
        info = find_info(f"{module}/{name}", file.aux[module][name])
        tensor = _stored_tensor(stored, tensor_name, file.tensor, path)
        source.add(f"{module}/{name}", tensor._replace(info=info))
    for key, value in by_key(file.state() or {}).items():
        source.add("/".join(key), _in_memory(value))
        source.state_keys["/".join(key)] = key
    return source


def _from_index(path: pathlib.Path, files: contextlib.ExitStack) -> Source:
    try:
        weight_map = json.loads(path.read_bytes())["weight_map"]
    except json.JSONDecodeError as error:
        raise Unreadable(f"the index is cut short, or is not JSON ({error})") from None
    except (KeyError, TypeError):
        raise Unreadable("it is JSON, but no index of shards: it has no `weight_map`") from None

    shard_names = sorted(set(weight_map.values()))
    for shard_name in shard_names:
        # A shard may be a link that leads elsewhere, as in the cache of `huggingface_hub`.
        spelling = pathlib.PureWindowsPath(shard_name)  # It knows both kinds of slash.
        if spelling.anchor or ".." in spelling.parts:
            raise Unreadable(f"the index points outside its folder, to {shard_name!r}")
    if any(name.endswith(_PICKLE_SUFFIXES) for name in shard_names):
        raise Unreadable(f"of each shard that the index lists, {PICKLE_ADVICE}")
    missing = [name for name in shard_names if not (path.parent / name).is_file()]
    if missing:
        raise Unreadable(f"the shard {listing(missing)} is missing from its folder. Download it")

    source = Source()
    for shard_name in shard_names:
        try:
            stored = files.enter_context(open_safetensors(path.parent / shard_name))
        except Unreadable as error:
            raise Unreadable(f"as for its shard {shard_name}, {error}") from None
        names = set(stored.keys())
        absent = [n for n, shard in weight_map.items() if shard == shard_name and n not in names]
        if absent:
            raise Unreadable(f"the index puts {listing(absent)} in {shard_name}, which lacks it")
        for name in sorted(names):
            source.add(
                name, _stored_tensor(stored, name, stored.get_tensor, path.parent / shard_name)
            )
    return source


def _from_npz(path: pathlib.Path, files: contextlib.ExitStack) -> Source:
    cut = "it is truncated or damaged, or is no .npz file. Copy it again"
    try:
        archive = files.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile:
        raise Unreadable(cut) from None

    def read(member: str, dtype: np.dtype) -> np.ndarray:
        try:
            with archive.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False).view(dtype)
        except (zipfile.BadZipFile, zlib.error):
            raise Unreadable(cut) from None

    source = Source()
    for member in archive.namelist():
        with archive.open(member) as file:
            is_old = np.lib.format.read_magic(file) == (1, 0)
            formats = np.lib.format
            read_header = formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise Unreadable(f"its entry {member!r} is no plain array: {PICKLE_ADVICE}")
        if dtype == np.dtype("V2"):  # NumPy writes bfloat16 as two bytes of no type.
            dtype = np.dtype(jnp.bfloat16)
        reader = _naming_file(path, functools.partial(read, member, dtype))
        source.add(member.removesuffix(".npy"), Tensor(shape, dtype, reader))
    return source
