"""Aux as JSON, with every type kept. `docs/checkpoints.md` describes the format."""

import base64
import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from haiku_aux._checkpoint import arrays
from haiku_aux._checkpoint.arrays import Unreadable, Unsavable
from haiku_aux._info.record import ROLES, STACK_KINDS, Info, Mark, ModuleInfo
from haiku_aux._info.tags import NO_TAGS, Tags
from haiku_aux._tree.paths import DictTree, Tree, check_two_levels, map_paths

FORMAT = "haiku_aux"
VERSION = 2

Json = Any
_LARGEST_ARRAY_IN_TEXT = 1024  # In bytes.
_PLAIN = frozenset({type(None), bool, int, str})
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "tags": Tags}
_KEYS = {kind: key for key, kind in (_COLLECTIONS | _MAPPINGS).items()}
_INFO_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Info)}


class Writer:
    """Encodes one document. Large arrays go to `tensors` if that is given, and else in the text."""

    def __init__(self, tensors: dict[str, np.ndarray] | None = None) -> None:
        self._tensors = tensors
        self._modules: dict[ModuleInfo, int] = {}

    def document(self, encoded_aux: Json, **more: Json) -> str:
        """The whole text, once everything has been encoded."""
        classes: dict[tuple[str, ...], int] = {}
        modules = [[name, classes.setdefault(own, len(classes))] for name, own in self._modules]
        head = {"format": FORMAT, "version": VERSION, "classes": list(classes), "modules": modules}
        return json.dumps({**head, "aux": encoded_aux, **more}, separators=(",", ":"))

    def tree(self, tree: Tree, what: str) -> Json:
        """A two-level tree. `what` names it in errors."""
        check_two_levels(tree, what)
        for module, bundle in tree.items():
            for name in bundle:
                if type(module) is not str or type(name) is not str:
                    raise TypeError(f"Cannot save {module!r}/{name!r}: both must be strings.")

        def encode(path: str, value: object) -> Json:
            try:
                return self._value(value)
            except Unsavable as error:
                raise TypeError(f"Cannot save the {what} of {path!r}: {error}.") from None

        return map_paths(encode, tree)

    def _value(self, value: Any) -> Json:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is Info:
            return {"info": self._info(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is complex:
            return {"complex": [self._value(value.real), self._value(value.imag)]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is list:
            return [self._value(item) for item in value]
        if kind in (dict, Tags):
            return {_KEYS[kind]: [[self._value(k), self._value(v)] for k, v in value.items()]}
        if kind in _KEYS:
            return {_KEYS[kind]: [self._value(item) for item in value]}
        if isinstance(value, np.dtype):
            return {"dtype": arrays.dtype_name(value)}
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return {"array": self._array(value)}
        raise Unsavable(
            f"a {kind.__name__} could only come back by importing code. Turn it into numbers, "
            "strings, arrays, tuples, lists, sets or dicts"
        )

    def _array(self, value: object) -> Json:
        array = arrays.on_host(value)
        fields = {"kind": arrays.kind_of(value), "dtype": array.dtype.name, "shape": array.shape}
        if self._tensors is None or array.nbytes <= _LARGEST_ARRAY_IN_TEXT:
            return {**fields, "data": base64.b64encode(array.tobytes()).decode()}
        name = f"aux:{len(self._tensors)}"  # No parameter's name is without a slash.
        self._tensors[name] = array.reshape(-1).view(np.uint8)
        return {**fields, "tensor": name}

    def _module(self, module: ModuleInfo) -> int:
        return self._modules.setdefault(module, len(self._modules))

    def _info(self, info: Info) -> Json:
        fields = {
            key: value for key, value in vars(info).items() if value is not _INFO_DEFAULTS[key]
        }
        fields["dtype"] = arrays.dtype_name(info.dtype)
        fields["init"] = self._value(info.init)
        if info.module:
            fields["module"] = self._module(info.module)
        if info.parents:
            fields["parents"] = [self._module(parent) for parent in info.parents]
        if "tags" in fields:
            fields["tags"] = self._value(info.tags)
        if info.marks:
            fields["marks"] = [[mark.kind, *map(self._value, mark.data)] for mark in info.marks]
        return fields


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    """Turns whatever goes wrong with a document into one error that names it."""
    try:
        yield
    except Unreadable as error:
        raise ValueError(f"Cannot read {source}: {error}.") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"Cannot read {source}: it is damaged ({error!r}).") from error


class Reader:
    """Decodes one document. It builds only the types listed here, and imports nothing."""

    def __init__(
        self, text: str | bytes, read_tensor: Callable[[str], np.ndarray] | None = None
    ) -> None:
        try:
            self.document = json.loads(text)
        except json.JSONDecodeError as error:
            raise Unreadable(f"its JSON is cut short, or is not JSON ({error})") from None
        if not isinstance(self.document, dict) or self.document.get("format") != FORMAT:
            raise Unreadable("it was not written by haiku_aux")
        if self.document["version"] > VERSION:
            raise Unreadable(
                f"it has the newer format version {self.document['version']}, and this haiku_aux "
                f"reads up to {VERSION}. Upgrade haiku_aux"
            )
        classes = [tuple(names) for names in self.document["classes"]]
        self._modules = [ModuleInfo(name, classes[i]) for name, i in self.document["modules"]]
        self._read_tensor = read_tensor

    def tree(self, key: str) -> DictTree:
        """The two-level tree under this key of the document."""
        return map_paths(lambda _, data: self._value(data), self.document[key])

    def _value(self, data: Json) -> Any:
        if type(data) is list:
            return [self._value(item) for item in data]
        if type(data) is not dict:
            return data
        ((key, body),) = data.items()
        match key:
            case "info":
                return self._info(body)
            case "float":
                return float(body)
            case "complex":
                return complex(*self._value(body))
            case "bytes":
                return base64.b64decode(body)
            case "dtype":
                return arrays.dtype_named(body)
            case "array":
                return self._array(body)
        if key in _MAPPINGS:
            return _MAPPINGS[key]({self._value(k): self._value(v) for k, v in body})
        return _COLLECTIONS[key](map(self._value, body))

    def _array(self, body: Json) -> Any:
        raw: Any
        if "tensor" in body and self._read_tensor:
            raw = self._read_tensor(body["tensor"])
        else:
            raw = bytearray(base64.b64decode(body["data"]))
        array = np.frombuffer(raw, arrays.dtype_named(body["dtype"])).reshape(body["shape"])
        return arrays.as_kind(array, body["kind"])

    def _info(self, body: Json) -> Info:
        fields: Json = {
            key: tuple(data) if type(data) is list else data for key, data in body.items()
        }
        fields["dtype"] = arrays.dtype_named(body["dtype"])
        fields["init"] = self._value(body["init"])
        fields["tags"] = self._value(body["tags"]) if "tags" in body else NO_TAGS
        if "module" in body:
            fields["module"] = self._modules[body["module"]]
        fields["parents"] = tuple([self._modules[index] for index in body.get("parents", ())])
        marks = body.get("marks", ())
        fields["marks"] = tuple([Mark(kind, tuple(self._value(data))) for kind, *data in marks])
        info = Info(**fields)
        if not _is_consistent(info):
            raise Unreadable(f"it is damaged, as the fields of {info.path!r} do not fit together")
        return info


def _is_consistent(info: Info) -> bool:
    rank, stack_rank = len(info.shape), len(info.stack_shape)
    fans = info.fan_in_axes + info.fan_out_axes
    return (
        all(type(size) is int and size >= 0 for size in info.shape)
        and type(info.order) is int
        and info.shape[:stack_rank] == info.stack_shape
        and len(info.axes) == rank
        and len(info.stack_kinds) == stack_rank
        and len(set(fans).intersection(range(stack_rank, rank))) == len(fans)
        and set(info.stack_kinds).issubset(STACK_KINDS)
        and set(info.ruled_out).issubset(ROLES)
        and info.source in ("rule", "tag", "use", None)
    )


def to_json(aux: Tree) -> str:
    """An aux tree as versioned JSON, from which `from_json` returns equal values of equal types.

    Raises:
        TypeError: naming the parameter, for a value that could not come back as it is.

    >>> hka.from_json(hka.to_json({"layer": {"w": ("in", None, float("inf"))}}))
    {'layer': {'w': ('in', None, inf)}}
    """
    writer = Writer()
    return writer.document(writer.tree(aux, "aux"))


def from_json(text: str | bytes) -> DictTree:
    """The aux tree that `to_json` wrote. Nothing is unpickled or imported."""
    with reading("this aux"):
        # As bytes, the text may start with a byte order mark.
        return Reader(text.encode() if isinstance(text, str) else text).tree("aux")
