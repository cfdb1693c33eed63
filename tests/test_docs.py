"""The manual does what it says."""

import inspect
import pathlib
import re
import runpy

import pytest

import haiku_aux as hka

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@EACH_PAGE
def test_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text("utf-8")):
        if language == "python":
            capsys.readouterr()
            exec(compile(text, page.name, "exec"), names)
        elif language == "text":
            assert capsys.readouterr().out == text
        else:  # These are the docstrings' examples, which run as doctests.
            assert (language, page.name) == ("pycon", "api.md")


@EACH_PAGE
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path).read_text("utf-8"))
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current_and_misses_no_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert text == runpy.run_path(str(ROOT / "docs/build_api.py"))["page"]()
    for prefix, module in [
        ("", hka),
        *((f"{n}.", getattr(hka, n)) for n in ("optim", "distributed", "mup")),
    ]:
        for name, value in vars(module).items():
            home = getattr(value, "__module__", "")
            ours = home.startswith(module.__name__) and not inspect.ismodule(value)
            assert name.startswith("_") or not ours or f"\n## {prefix}{name}\n" in text
