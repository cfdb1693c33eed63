"""Our creator, getter and method interceptor. One set serves all the nested contexts."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import haiku as hk
import jax

from haiku_aux._core import internals
from haiku_aux._core.box import ParamAndAux, assemble, box, disassemble, refuse, unbox
from haiku_aux._core.errors import OrderingError, blame
from haiku_aux._core.ledger import Entry, Ledger
from haiku_aux._core.site import Context, Site, at, current, thread

# JAX's caches ignore Haiku's hooks, but respect this.
_cache_key = jax.make_user_context(default_value=None)
_NOTHING = contextlib.nullcontext()


def uncached(init: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes a jitted `init` run our hooks, and keeps its boxes from its other callers."""
    home = getattr(init, "__globals__", {}).get("__name__", "")
    plain = inspect.isfunction(init) and home.startswith(("haiku.", "haiku_aux."))
    return _NOTHING if plain else _cache_key(object())


def _cached() -> contextlib.AbstractContextManager[Any]:
    """Ends `uncached` once the model is really running, or each operation would compile anew."""
    return _NOTHING if _cache_key.value is None else _cache_key(None)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Installs the hooks, which must be outermost to decide what is stored."""
    for hook in internals.parameter_hooks():
        if not getattr(hook, "__module__", "").startswith("haiku_aux."):
            raise OrderingError(
                f"The hook {getattr(hook, '__qualname__', hook)!r} is installed outside "
                "haiku_aux's, so it would see ParamAndAux boxes in place of arrays. Reorder them, "
                "with `hka.attach` outside `hk.custom_creator` and `hk.custom_getter`, or use "
                "`hka.wrap` on the outermost transform, which works with hooks in any order."
            )
    try:
        with hk.custom_creator(_create), hk.custom_getter(_get), hk.intercept_methods(_intercept):
            yield
    except (TypeError, ValueError) as error:
        # JAX's primitives reject a box without touching it, so it had no chance to speak.
        if "__jax_array__" in str(error):
            for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__):
                for value in frame.f_locals.values():
                    if isinstance(value, ParamAndAux):
                        refuse(value)
        raise


def annotate(entry: Entry, full_name: str, name: str, dtype: Any, param: Any) -> ParamAndAux:
    """Folds the open contexts, from outer to inner, over one parameter."""
    site, module = entry.site, entry.module
    place = (site.lifts, full_name)
    memory = site.memory
    rank = memory.ranks.setdefault(place, len(memory.ranks))
    # Each branch of `hk.cond` creates the parameter again, and must give equal static data.
    key = (place, type(module), entry.shape, dtype, *[layer.key for layer in site.layers])
    first, arrays = memory.annotations.get(key, (None, 0))
    if first and not arrays:
        return assemble(first, [param])

    context = Context(
        full_name, name, module, entry.shape, dtype, entry.init, param, None, site, rank
    )
    with blame(full_name):
        outer, *inner = [layer.annotator for layer in site.layers if layer.annotator]
        aux = outer(context)
        for annotator in inner:
            aux = annotator(dataclasses.replace(context, aux=aux))
        boxed = box(param, aux, full_name)
    children, skeleton = disassemble(boxed)
    if first and (first.treedef, arrays) == (skeleton.treedef, len(children) - 1):
        return assemble(first, children)
    memory.annotations[key] = skeleton, len(children) - 1
    return boxed


def _create(next_creator: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Any:
    site = current()
    if not (site and hk.running_init()):
        return next_creator(shape, dtype, init)
    with _cached():
        param = unbox(next_creator(shape, dtype, init))
        if param is hk.DO_NOT_STORE or param is None:
            return param
        bundle = hk.current_name()
        name = context.full_name[len(bundle) + 1 :]
        asked = tuple(map(int, context.original_shape))
        entry = Entry(site, asked, context.original_init, context.module)
        site.ledger.created((bundle, name), entry, param)
        if not any(layer.annotator for layer in site.layers):
            return param
        full_name = (context.lifted_prefix_name or "") + context.full_name
        return annotate(entry, full_name, name, context.original_dtype, param)


def _get(next_getter: Any, value: Any, context: Any) -> Any:
    if site := current():
        site.ledger.read(context.full_name)
    return next_getter(unbox(value))


def _intercept(next_method: Any, args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
    if context.method_name == "params_dict":  # It bypasses getters.
        return {path: unbox(leaf) for path, leaf in next_method(*args, **kwargs).items()}
    site, module = current(), context.module
    if not (site and hk.running_init()):
        return next_method(*args, **kwargs)
    if internals.is_lift(module) and context.method_name == "__call__":
        return _lift(site, module, lambda: next_method(*args, **kwargs))

    # A module stays under the contexts that it was constructed in, even once they have closed.
    if site.wrapped and context.method_name == "__init__":
        site.memory.births[id(module)] = module, site.layers
    _, born = site.memory.births.get(id(module), (None, ()))
    layers, callers = site.layers, site.callers
    if id(module) not in [id(caller) for _, caller in callers]:
        callers = (*callers, (site.prefix, module))
    if born != layers:
        kept = [layer for layer in layers if layer.open or layer in born]
        layers = (*kept, *[layer for layer in born if layer not in kept])
    thread.site = site._replace(layers=layers, callers=callers, method_class=context.orig_class)
    try:
        with _cached():
            return next_method(*args, **kwargs)
    finally:
        thread.site = site


def _lift(site: Site, lifter: hk.Module, call: Callable[[], Any]) -> Any:
    prefix, ledger = internals.lift_prefix(lifter), Ledger()
    inner = site._replace(
        depth=internals.transform_depth() + 1,
        ledger=ledger,
        lifts=(*site.lifts, lifter.module_name),
        prefix=site.prefix + prefix,
    )
    with at(inner), uncached(internals.lifted_function(lifter)):
        params, state = call()
    ledger.unstack(lifter, params, len(site.callers))
    for (bundle, name), entry in ledger.settle(params, site).items():
        site.ledger.entries[prefix + bundle, name] = entry  # A second call keeps its place.
    return params, state
