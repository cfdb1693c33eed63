"""Checks that a params tree is the one that an aux tree describes."""

from haiku_aux._errors import listing
from haiku_aux._info.lookup import find_info
from haiku_aux._tree.paths import Tree, check_params_match_aux, items, map_paths


def assert_compatible(params: Tree, aux: Tree, *, dtypes: bool = True) -> None:
    """Raises unless `params` has the paths of `aux`, and the shapes and dtypes of its `Info`s.

    Pass `dtypes=False` for parameters that were cast after `init`.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2, with_bias=False)(x)), jnp.ones(3))
    >>> hka.assert_compatible({"linear": {"w": jnp.ones((3, 2))}}, aux)
    """
    check_params_match_aux(params, aux)
    fields = ("shape", "dtype") if dtypes else ("shape",)

    def mismatch(path: str, value: object, param: object) -> str | None:
        info = find_info(path, value)
        if info is None:
            return None
        for field in fields:
            expected = getattr(info, field)
            actual = getattr(param, field, expected)
            if actual != expected:
                return f"{path} has {field} {actual}, not {expected}"
        return None

    mismatches = [text for _, text in items(map_paths(mismatch, aux, params)) if text]
    if mismatches:
        raise ValueError(
            f"`params` does not fit `aux`: {listing(mismatches)}. Take both from the same model, "
            "and `unreplicate` parameters that have a device axis."
        )
