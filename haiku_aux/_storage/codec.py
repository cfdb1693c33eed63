"""Aux as JSON, with every type kept. `docs/checkpoints.md` describes the format."""

import base64
import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_aux._core import collector
from haiku_aux._core.tree import NewTree, Tree, check_tree
from haiku_aux._info.record import NO_TAGS, Info, Mark, ModuleInfo, Tags

FORMAT, VERSION = "haiku_aux", 1

_PLAIN = frozenset({type(None), bool, int, str})
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "tags": Tags}
_NAMES = {kind: name for name, kind in (_COLLECTIONS | _MAPPINGS).items()}
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Info)}
_TUPLES = ("shape", "axes", "stack_shape", "fan_in_axes", "fan_out_axes", "stacks")


class Unsavable(TypeError):
    """A value that could not come back as it is."""


class Unreadable(ValueError):
    """A document that this version cannot read."""


def on_host(value: Any) -> np.ndarray:
    """The array in C order and little-endian, as the file holds it."""
    if isinstance(value, jax.core.Tracer):
        raise Unsavable("it is traced. Save outside `jit`")
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise Unsavable("it is a PRNG key. Save `jax.random.key_data(key)`")
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise Unsavable("other processes hold parts of it. Use Orbax, with `hka.to_json(aux)`")
    elif type(value) is not np.ndarray and not isinstance(value, np.generic):
        raise Unsavable(f"it is a {type(value).__name__}, not an array")
    array = np.asarray(value, order="C")
    _dtype_name(array.dtype)
    return array


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    if not (dtype.isnative and (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number))):
        raise Unsavable(f"its dtype {dtype} is not a native number. Use a list, or `astype`")
    return dtype.name


def kind_of(array: Any) -> str:
    """Which of the three kinds of array this is."""
    return (
        "jax"
        if isinstance(array, jax.Array)
        else "numpy"
        if type(array) is np.ndarray
        else "scalar"
    )


def as_kind(array: np.ndarray, kind: str) -> Any:
    """The inverse of `on_host`."""
    if kind != "jax":
        return array if kind == "numpy" else array[()]
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise Unreadable(f"it holds {array.dtype} JAX arrays, which need `jax_enable_x64` to be on")
    return jax.device_put(array)


class Writer:
    """Encodes one aux tree. Arrays go to `tensors` if there are any, and else into the text."""

    def __init__(self, tensors: dict[str, np.ndarray] | None = None) -> None:
        self.tensors = tensors
        self.lineages: dict[tuple[str, ...], int] = {}
        self.modules: dict[ModuleInfo, int] = {}

    def document(self, aux: Tree, **more: Any) -> str:
        check_tree(aux, "aux")
        tree: NewTree = {}
        for module, bundle in aux.items():
            tree[module] = {}
            for name, value in bundle.items():
                try:
                    if type(module) is not str or type(name) is not str:
                        raise Unsavable("its module and name are not both strings")
                    tree[module][name] = self.value(value)
                except Unsavable as error:
                    raise TypeError(f"Cannot save the aux of '{module}/{name}': {error}.") from None
        modules = [
            [name, self.lineages.setdefault(classes, len(self.lineages))]
            for name, classes in self.modules
        ]
        head = {"format": FORMAT, "version": VERSION, "classes": list(self.lineages)}
        return json.dumps({**head, "modules": modules, "aux": tree, **more}, separators=(",", ":"))

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is Info:
            return {"info": self.info(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is complex:
            return {"complex": [self.value(value.real), self.value(value.imag)]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is list:
            return [self.value(item) for item in value]
        if kind in (dict, Tags):
            return {_NAMES[kind]: [[self.value(k), self.value(v)] for k, v in value.items()]}
        if kind in _NAMES:
            return {_NAMES[kind]: [self.value(item) for item in value]}
        if isinstance(value, np.dtype):
            return {"dtype": _dtype_name(value)}
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return {"array": self.array(value)}
        raise Unsavable(
            f"a {kind.__name__} could only come back by importing code. Turn it into numbers, "
            "strings, arrays, tuples, lists, sets or dicts"
        )

    def array(self, value: Any) -> dict[str, Any]:
        array = on_host(value)
        fields = {"kind": kind_of(value), "dtype": array.dtype.name, "shape": array.shape}
        if self.tensors is None or array.nbytes <= 1024:
            return {**fields, "data": base64.b64encode(array.tobytes()).decode()}
        name = f"aux:{len(self.tensors)}"  # No parameter's name is without a slash.
        self.tensors[name] = array.reshape(-1).view(np.uint8)
        return {**fields, "tensor": name}

    def info(self, info: Info) -> dict[str, Any]:
        fields = {
            k: v for k, default in _DEFAULTS.items() if (v := getattr(info, k)) is not default
        }
        fields["dtype"] = _dtype_name(info.dtype)
        fields["init"] = self.value(info.init)
        if info.module:
            fields["module"] = self.modules.setdefault(info.module, len(self.modules))
        if info.parents:
            fields["parents"] = [
                self.modules.setdefault(m, len(self.modules)) for m in info.parents
            ]
        if "tags" in fields:
            fields["tags"] = self.value(info.tags)
        return fields


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    """Turns whatever goes wrong with a document into one error that names it."""
    try:
        yield
    except Unreadable as error:
        raise ValueError(f"Cannot read {source}: {error}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"Cannot read {source}: it is damaged ({error!r}).") from error


class Reader:
    """Decodes one document. It builds only the types listed here, and imports nothing."""

    def __init__(self, text: str | bytes, tensor: Any = None) -> None:
        try:
            self.document = document = json.loads(text)
        except json.JSONDecodeError as error:
            raise Unreadable(f"its JSON is cut short, or is not JSON ({error})") from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise Unreadable("it was not written by haiku_aux")
        if document["version"] > VERSION:
            raise Unreadable(
                f"it has the newer format version {document['version']}, and this haiku_aux "
                f"reads up to {VERSION}. Upgrade haiku_aux"
            )
        lineages = [tuple(classes) for classes in document["classes"]]
        self.modules = [ModuleInfo(name, lineages[index]) for name, index in document["modules"]]
        self.tensor = tensor

    def aux(self) -> NewTree:
        tree = self.document["aux"]
        return {m: {n: self.value(v) for n, v in bundle.items()} for m, bundle in tree.items()}

    def value(self, data: Any) -> Any:
        if type(data) is list:
            return [self.value(item) for item in data]
        if type(data) is not dict:
            return data
        ((kind, body),) = data.items()
        match kind:
            case "info":
                return self.info(body)
            case "float":
                return float(body)
            case "complex":
                return complex(*self.value(body))
            case "bytes":
                return base64.b64decode(body)
            case "dtype":
                return _dtype(body)
            case "array":
                raw = (
                    self.tensor(body["tensor"])
                    if "tensor" in body
                    else bytearray(base64.b64decode(body["data"]))
                )
                array = np.frombuffer(raw, _dtype(body["dtype"])).reshape(body["shape"])
                return as_kind(array, body["kind"])
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({self.value(k): self.value(v) for k, v in body})
        return _COLLECTIONS[kind](map(self.value, body))

    def info(self, fields: dict[str, Any]) -> Info:
        for name in _TUPLES:
            if name in fields:
                fields[name] = tuple(fields[name])
        fields["dtype"] = _dtype(fields["dtype"])
        fields["init"] = self.value(fields["init"])
        fields["tags"] = self.value(fields["tags"]) if "tags" in fields else NO_TAGS
        if "module" in fields:
            fields["module"] = self.modules[fields["module"]]
        fields["parents"] = tuple([self.modules[index] for index in fields.get("parents", ())])
        fields["marks"] = tuple([Mark(*mark) for mark in fields.get("marks", ())])
        return Info(**fields)


@functools.lru_cache(maxsize=64)
def _dtype(name: str) -> np.dtype:
    _dtype_name(dtype := np.dtype(name))
    return dtype


@collector.paused()
def to_json(aux: Tree) -> str:
    """An aux tree as versioned JSON, from which `from_json` returns equal values of equal types.

    Raises:
        TypeError: naming the parameter, for a value that could not come back as it is.

    >>> hka.from_json(hka.to_json({"layer": {"w": ("in", None, float("inf"))}}))
    {'layer': {'w': ('in', None, inf)}}
    """
    return Writer().document(aux)


@collector.paused()
def from_json(text: str | bytes) -> NewTree:
    """The aux tree that `to_json` wrote. Nothing is unpickled or imported."""
    with reading("this aux"):
        return Reader(text.encode() if isinstance(text, str) else text).aux()
