"""The public `wrap`: the core's, with a default annotator and a last pass over each `Info`."""

from collections.abc import Hashable
from typing import Any

import haiku as hk
import jax

from haiku_aux._core import wrap as core
from haiku_aux._core.attach import Annotator
from haiku_aux._core.box import box
from haiku_aux._core.ledger import Entry, Key
from haiku_aux._core.tree import NewTree
from haiku_aux._info.infer import ancestry, infer, place
from haiku_aux._info.record import Info, Mark


def wrap(transformed: core.Model, annotator: Annotator = infer) -> core.Model:
    """The same kind of transformed model, whose `init` gives every parameter an aux.

    Our hooks go outermost, so the model's own creators and getters work in any order. State is
    never boxed, and `apply` computes exactly what it did.

    >>> model = hka.wrap(hk.transform(lambda x: hk.Linear(2)(x)))
    >>> params, aux = hka.split(model.init(jax.random.key(0), jnp.ones(3)))
    >>> aux["linear"]["w"]
    Info('linear/w', role='weight', shape=(3, 2), fan_in_axes=(0,), fan_out_axes=(1,))
    """
    return core.wrap(transformed, annotator, complete)


def complete(boxed: NewTree, entries: dict[Key, Entry]) -> NewTree:
    """Gives each `Info` what is known only at the end: its path, stack axes and order."""
    starts: dict[Hashable, int] = {}
    for order, ((bundle, name), entry) in enumerate(entries.items()):
        leaf = boxed[bundle][name]
        aux = leaf.aux
        changes = {
            "order": order,
            "stacks": tuple([starts.setdefault(stack, order) for stack in entry.stacks]),
            "marks": (*_attention(entry, name), *entry.marks),
        }
        if entry.copies:
            changes["parents"] = ancestry(entry.site, entry.module, entry.copies)
        if isinstance(aux, Info):
            aux = place(aux, bundle, name, leaf.param, **changes)
        else:  # An annotator may have put one inside a value of its own.
            values, treedef = jax.tree.flatten(aux)
            if not any(isinstance(value, Info) for value in values):
                continue
            aux = jax.tree.unflatten(
                treedef,
                [
                    place(v, bundle, name, leaf.param, **changes) if isinstance(v, Info) else v
                    for v in values
                ],
            )
        boxed[bundle][name] = box(leaf.param, aux, f"{bundle}/{name}")
    return boxed


def query_mark(module: Any, caller: Any) -> Mark | None:
    """The head size, if `module` is the query projection of Haiku's attention."""
    if isinstance(caller, hk.MultiHeadAttention) and getattr(module, "name", None) == "query":
        return Mark("query", caller.module_name, int(caller.key_size), int(caller.num_heads))
    return None


def _attention(entry: Entry, name: str) -> list[Mark]:
    callers = entry.site.callers
    mark = name == "w" and len(callers) > 1 and query_mark(entry.module, callers[-2][1])
    return [mark] if mark else []
