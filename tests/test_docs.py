"""The manual and the examples do what they say."""

import inspect
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

import haiku_aux as hka

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ORBAX_WARNING = "ignore:jax.sharding.SingleDeviceSharding is deprecated"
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


def python(*args):
    return subprocess.check_output([sys.executable, "-W", "error", *args], cwd=ROOT, text=True)


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def test_importing_loads_no_extra():
    # Haiku itself loads Flax, where that is installed.
    script = "import sys, haiku; m = {*sys.modules}; import haiku_aux; print(*{*sys.modules} - m)"
    loaded = set(python("-c", script).split())
    assert "safetensors" in loaded
    assert not {"matplotlib", "orbax", "sklearn", "flax", "huggingface_hub"} & loaded


def test_digits():
    output = python("examples/digits.py")
    assert numbers(r"accuracy ([\d.]+)%", output)[-1] >= 95
    assert re.search(r"head/w +weight.*True", output) and re.search(r"head/b +bias.*False", output)


def test_tracker():
    assert numbers(r"(\d+) steps", python("examples/tracker.py")) == [100] * 4


def test_finetune():
    output = python("examples/finetune.py")
    before, after = numbers(r"([\d.]+) (?:before|after)", output)
    assert after < before < 3
    assert numbers(r"(?m)^\w+/embeddings .* (\S+)$", output) == [0, 0]


def test_parallel():
    output = python("-W", ORBAX_WARNING, "examples/parallel.py")
    losses = numbers(r"loss ([\d.]+)", output)
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-3) and output.endswith("True\n")


def test_mup_sweep(tmp_path):
    output = python("examples/mup_sweep.py", tmp_path / "sweep.png")
    plain, mup = (numbers(rf"{name} .* 2\^(-\d+)", output) for name in ("plain", "muP"))
    assert len(mup) == 3 and max(mup) - min(mup) <= 1 < plain[0] - plain[-1]
    assert (tmp_path / "sweep.png").stat().st_size
