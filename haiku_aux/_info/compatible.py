"""Checks that a params tree is the one that an aux tree describes."""

from haiku_aux._core.errors import listing
from haiku_aux._core.tree import Tree, check_same_paths, check_unboxed, items, map_paths
from haiku_aux._info.record import Info


def assert_compatible(params: Tree, aux: Tree, *, dtypes: bool = True) -> None:
    """Raises unless `params` has the paths of `aux`, and the shapes and dtypes of its `Info`s.

    Pass `dtypes=False` for parameters that were cast after `init`.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2, with_bias=False)(x)), jnp.ones(3))
    >>> hka.assert_compatible({"linear": {"w": jnp.ones((3, 2))}}, aux)
    """
    check_same_paths(params=params, aux=aux)
    check_unboxed(params)

    def fault(path: str, info: object, param: object) -> str | None:
        if isinstance(info, Info):
            for field in ("shape", "dtype") if dtypes else ("shape",):
                expected = getattr(info, field)
                if (actual := getattr(param, field, expected)) != expected:
                    return f"{path} has {field} {actual}, not {expected}"
        return None

    if faults := [text for _, text in items(map_paths(fault, aux, params)) if text]:
        raise ValueError(
            f"`params` does not fit `aux`: {listing(faults)}. Take both from the same model, "
            "and `unreplicate` parameters that have a device axis."
        )
