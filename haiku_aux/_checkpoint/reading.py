"""Carries out a plan: reads each tensor once, and holds as few as it can at a time."""

import collections
from collections.abc import Iterator

import numpy as np

from haiku_aux._checkpoint.arrays import slice_at
from haiku_aux._checkpoint.plan import Piece, Transfer
from haiku_aux._checkpoint.sources import Source
from haiku_aux._info.record import Info


def _groups(transfers: list[Transfer]) -> list[list[Transfer]]:
    """Transfers that share a tensor or a parameter, so that each tensor is read just once."""
    leaders: dict[tuple[str, str], tuple[str, str]] = {}

    def leader(item: tuple[str, str]) -> tuple[str, str]:
        while leaders.setdefault(item, item) != item:
            item = leaders[item]
        return item

    for transfer in transfers:
        for piece in transfer.pieces:
            leaders[leader(("tensor", transfer.name))] = leader(("parameter", piece.path))
    groups = collections.defaultdict(list)
    for transfer in transfers:
        groups[leader(("tensor", transfer.name))].append(transfer)
    return list(groups.values())


def read_parameters(
    source: Source, transfers: list[Transfer], targets: dict[str, Info], fresh: set[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each parameter on the host, as soon as it is whole."""

    def largest_tensor(group: list[Transfer]) -> int:
        return max(int(np.prod(source.tensors[transfer.name].shape)) for transfer in group)

    # A fused tensor is larger than any parameter in it, so those go first, while there is room.
    for group in sorted(_groups(transfers), key=largest_tensor, reverse=True):
        params: dict[str, np.ndarray] = {}
        name, tensor = None, np.empty(0)
        for transfer in group:
            if transfer.name != name:
                del tensor
                name, tensor = transfer.name, np.asarray(source.tensors[transfer.name].read())
            is_ours = source.is_read_anew and len(group) == 1
            _fill(params, tensor, transfer, targets, fresh, may_keep_tensor=is_ours)
        del tensor
        while params:
            yield params.popitem()


def _fill(
    params: dict[str, np.ndarray],
    tensor: np.ndarray,
    transfer: Transfer,
    targets: dict[str, Info],
    fresh: set[str],
    may_keep_tensor: bool,
) -> None:
    for piece, part in zip(transfer.pieces, _split(slice_at(tensor, transfer.layer), transfer)):
        if piece.path in fresh:
            continue
        info = targets[piece.path]
        values = piece.arrangement.to_stored(part)
        if piece.factor != 1:
            values = values.astype(np.promote_types(values.dtype, np.float32)) * piece.factor
        is_ready = values.dtype == info.dtype and not piece.layer and len(transfer.pieces) == 1
        if is_ready and may_keep_tensor:
            params[piece.path] = values
            continue
        if piece.path not in params:
            params[piece.path] = np.empty(info.shape, info.dtype)
        _copy_checked(slice_at(params[piece.path], piece.layer), values, transfer.name, piece)


def _split(tensor: np.ndarray, transfer: Transfer) -> list[np.ndarray]:
    tensor = tensor.reshape(transfer.shape)
    axis = transfer.pieces[0].arrangement.fan_out_axis
    if len(transfer.pieces) == 1 or axis is None:
        return [tensor]
    ends = np.cumsum([piece.arrangement.shape[axis] for piece in transfer.pieces])
    return np.split(tensor, ends[:-1], axis)


def _copy_checked(target: np.ndarray, values: np.ndarray, name: str, piece: Piece) -> None:
    """Copies with a cast, unless that turns a value into another one by far."""
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(target, values, casting="unsafe")
    if target.dtype == values.dtype:
        return
    if target.dtype.kind in "iu":
        overflows = not np.array_equal(target, values)
    else:
        overflows = bool(np.isinf(target).any()) and np.isinf(target).sum() > np.isinf(values).sum()
    if overflows:
        raise ValueError(
            f"{name!r} has values that are too large for {target.dtype}, the dtype of "
            f"{piece.path!r}. Describe the model with a wider dtype."
        )
