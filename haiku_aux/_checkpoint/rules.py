"""The rules of `rename`: patterns of names, with placeholders such as `{i}`."""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import Any

LAYOUTS = ("haiku", "torch")

Targets = str | tuple[str, ...] | list[str]
Rename = Mapping[str, Targets | Mapping[str, Targets]]
Bindings = dict[str, str]  # The text that each placeholder stands for.

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
# Haiku names the modules of one class `block`, `block_1` and so on, with no `block_0`.
_NUMBERED_MODULE = re.compile(r"_\{(\w+)\}(?=/)")
_EITHER = re.compile(f"{_NUMBERED_MODULE.pattern}|{_PLACEHOLDER.pattern}")


def _placeholders(text: str) -> list[str]:
    """Their names, in order."""
    return list(dict.fromkeys(_PLACEHOLDER.findall(text)))


class Pattern:
    """One side of a rule. The placeholders in `indices` stand for numbers, others for any text."""

    def __init__(self, text: str, indices: Container[str] = ()) -> None:
        self.text = text
        parts, end, seen = [], 0, set()
        for found in _EITHER.finditer(text):
            name, numbers_a_module = found[1] or found[2], bool(found[1])
            any_text = "[^/]+?" if numbers_a_module else ".+?"
            wanted = "[0-9]+" if name in indices else any_text
            group = f"(?P=p{name})" if name in seen else f"(?P<p{name}>{wanted})"
            parts.append(re.escape(text[end : found.start()]))
            parts.append(f"(?:_{group})?" if numbers_a_module else group)
            end = found.end()
            seen.add(name)
        self._regex = re.compile("".join([*parts, re.escape(text[end:])]), re.DOTALL)

    def match(self, name: str) -> Bindings | None:
        """What the placeholders stand for, if the name fits."""
        found = self._regex.fullmatch(name)
        return found and {key[1:]: text or "0" for key, text in found.groupdict().items()}

    def fill(self, bindings: Bindings, existing: Container[str] = ()) -> str:
        """The name. It leaves out a module's `_0` if only that gives an existing one."""

        def without_zero(found: re.Match[str]) -> str:
            return "" if bindings[found[1]] == "0" else found[0]

        spellings = self.text, _NUMBERED_MODULE.sub(without_zero, self.text)
        full, short = (_PLACEHOLDER.sub(lambda found: bindings[found[1]], s) for s in spellings)
        return short if short in existing and full not in existing else full


@dataclasses.dataclass(eq=False)
class Rule:
    """One entry of `rename`."""

    source: Pattern
    targets: list[Pattern]  # Several share a fused tensor along its fan-out.
    layout: str
    stack_indices: list[str]  # Placeholders on the source's side alone. They index the target.
    source_indices: list[str]  # Placeholders on the target's side alone. They index the source.


def _check_layout(layout: object) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"`layout` must be 'torch' or 'haiku', not {layout!r}.")


def parse_rules(rename: Rename | None, layout: str) -> list[Rule]:
    """The rules in order. `layout` holds for those that state none."""
    _check_layout(layout)
    if not isinstance(rename, Mapping | None):
        raise TypeError(
            f"`rename` must map source names to paths, not be a {type(rename).__name__}."
        )
    return [_parse_rule(source, given, layout) for source, given in (rename or {}).items()]


def _parse_rule(source: str, given: object, layout: str) -> Rule:
    if isinstance(given, Mapping) and given.keys() == {"to", "layout"}:
        given, layout = given["to"], given["layout"]
        _check_layout(layout)
    targets: list[Any] = list(given) if isinstance(given, tuple | list) else [given]
    if not targets or not all(isinstance(text, str) for text in [source, *targets]):
        raise TypeError(
            f"The rule for {source!r} must be a path, a tuple of paths, or "
            f"{{'to': ..., 'layout': ...}}, not {given!r}."
        )
    of_source, of_targets = _placeholders(source), _placeholders(targets[0])
    if any(set(_placeholders(target)) != set(of_targets) for target in targets):
        raise ValueError(f"In the rule for {source!r}, give all the paths the same placeholders.")
    stack_indices = [name for name in of_source if name not in of_targets]
    source_indices = [name for name in of_targets if name not in of_source]
    return Rule(
        Pattern(source.replace("//", "/"), stack_indices),
        [Pattern(target, source_indices) for target in targets],
        layout,
        stack_indices,
        source_indices,
    )
