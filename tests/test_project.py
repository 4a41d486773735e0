"""The manual's examples, and the package's layers."""

import ast
import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import rfjax as rf

ROOT = Path(__file__).parent.parent
LAYERS = ["numerics", "model", "theory", "empirical", "search", "report"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCTESTED = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "rfjax").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]
EXAMPLES = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "example"})
    plt.close("all")


@pytest.mark.parametrize("module", DOCTESTED)
def test_docstring_examples(module):
    plt.switch_backend("agg")
    outcome = doctest.testmod(importlib.import_module(module))
    plt.close("all")
    assert outcome.attempted and not outcome.failed


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in rf.__all__ if f"`{name}" not in text] == []


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS):
        allowed = set(LAYERS[: rank + 1]) - ({"theory"} if layer == "empirical" else set())
        for path in (ROOT / "rfjax" / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("rfjax"):
                    assert node.module.split(".")[1] in allowed, (path.name, node.module)


def test_importing_is_silent_and_light():
    script = "import sys, rfjax; assert not {'pandas', 'matplotlib', 'optax'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout == done.stderr == b""


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on mappings is Linux's")
def test_compiled_programs_are_dropped_before_they_exhaust_the_mappings():
    script = """
import jax, rfjax as rf
from jax.extend.backend import get_backend
rf.numerics.programs._FULL = 0
kept = jax.jit(lambda x: x + 1)
kept(1.0)
assert get_backend().live_executables()
rf.numerics.programs.prepare_jax()
assert not get_backend().live_executables() and kept(1.0) == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)
