"""Opens and writes safetensors files, with errors that name the cause."""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from haiku_aux._checkpoint.arrays import Unreadable

PathLike = str | os.PathLike[str]

PICKLE_ADVICE = (
    "it is a pickle or a PyTorch file, which can run code when it is opened, so we never do. If "
    "you trust it, convert it: `safetensors.torch.save_file(torch.load(path, weights_only=True), "
    "new_path)` for PyTorch, or unpickle it yourself and pass the arrays"
)


def as_path(path: PathLike) -> pathlib.Path:
    """The path, with `~` for the home folder."""
    return pathlib.Path(path).expanduser()


def diagnose(path: pathlib.Path) -> str | None:
    """Why a file is not what its name promises, if its first bytes show that."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and not the weights. Run `git lfs pull`"
    if start[8:10] == b'{"':  # The length of a safetensors header may start like anything.
        return None
    is_pickle = start[:1] == b"\x80" and start[1:2] in b"\x02\x03\x04\x05" and len(start) > 1
    if is_pickle or (start.startswith(b"PK") and b".pkl" in start):
        return f"it is not a safetensors file: {PICKLE_ADVICE}"
    return None


@contextlib.contextmanager
def open_safetensors(path: pathlib.Path) -> Iterator[Any]:
    """The open file. It is read and not mapped, so a tensor takes memory only while it is held."""
    with path.open("rb") as file:
        start = file.read(10)
    try:
        opened = safetensors.safe_open(path, framework="numpy", backend="pread")
    except safetensors.SafetensorError as error:
        if start[8:] == b'{"' or len(start) < 10:
            cause = "it is truncated or damaged. Copy it again, or use an earlier checkpoint"
        else:
            cause = "it is not a safetensors file. Read it with the tool that wrote it"
        raise Unreadable(f"{diagnose(path) or cause} ({error})") from None
    with opened:
        yield opened


def write_atomically(
    path: PathLike, tensors: dict[str, np.ndarray], metadata: dict[str, str]
) -> None:
    """Writes beside the target, flushes to disk, and then renames."""
    target = as_path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise OSError(
            f"Cannot save to {os.fspath(path)!r}: give a file's name in a folder that exists."
        )
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        draft, ordinary = pathlib.Path(folder, "draft"), pathlib.Path(folder, "ordinary")
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))
            if not number:
                raise
            raise OSError(int(number[1]), os.strerror(int(number[1])), os.fspath(path)) from error
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        ordinary.touch()  # safetensors makes its files private, whatever the umask says.
        shutil.copymode(target if target.exists() else ordinary, draft)
        draft.replace(target)
