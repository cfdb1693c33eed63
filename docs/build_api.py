"""Writes api.md from the docstrings. Run `python docs/build_api.py` after changing one."""

import inspect
import pathlib
import re
import textwrap

import haiku_aux as hka


def public():
    """Each public name with its object; the submodules' come last."""
    names = {name: getattr(hka, name) for name in hka.__all__}
    for prefix, module in list(names.items()):
        if inspect.ismodule(module):
            del names[prefix]
            names.update({f"{prefix}.{name}": getattr(module, name) for name in module.__all__})
    return names


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | None):
            default = Shown(getattr(default, "__name__", "..."))
        return parameter.replace(annotation=parameter.empty, default=default)

    return inspect.Signature(list(map(bare, inspect.signature(function).parameters.values())))


def markdown(value):
    parts = []
    for part in inspect.getdoc(value).split("\n\n"):
        if part.startswith(">>>"):
            part = f"```pycon\n{part}\n```"
        elif part.startswith("Returns:\n"):  # It is prose, where other sections are lists.
            part = "Returns:\n\n" + textwrap.dedent(part.removeprefix("Returns:\n"))
        elif heading := re.match(r"(\w+):\n", part):
            body = re.sub(r"(?m)^    (?=\S)", "- ", part[heading.end() :])
            body = re.sub(r"(?m)^- (\S+): ", r"- `\1`: ", body).replace("\n        ", "\n  ")
            part = f"{heading[1]}:\n\n{body}"
        parts.append(part)
    return "\n\n".join(parts)


def entry(name, value):
    parts = [f"## {name}"]
    if inspect.isfunction(value):
        parts.append(f"`hka.{name}{signature(value)}`")
    parts.append(markdown(value))
    members = vars(value).items() if inspect.isclass(value) else ()
    derived = [
        f"- `{n}`: {m.__doc__}" for n, m in members if isinstance(m, property) and n[0] != "_"
    ]
    return "\n\n".join([*parts, "Properties:", "\n".join(derived)] if derived else parts)


def page():
    head = (
        "# API reference\n\nThis page lists every public name. `python docs/build_api.py` builds "
        "it from the docstrings.\nThe examples assume that `hka`, `hk`, `jax`, `jnp` and `optax` "
        "are imported."
    )
    return "\n\n".join([head, *(entry(*item) for item in public().items())]) + "\n"


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
