"""The examples in the docs run, and the docs list what the product has."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import operator_table
import pytest

import jqsim as jq
from jqsim.training import config

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    exec(compile(code, page, "exec"), {})


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(jq.__path__, "jqsim.") if "__main__" not in module.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


def test_the_config_page_has_every_key(tmp_path):
    sections = {
        name: field.annotation for name, field in config.Config.model_fields.items() if name != "format_version"
    }
    keys = {f"{name}.{key}" for name, section in sections.items() for key in section.model_fields}
    assert (
        set(re.findall(r"(?:^\| |, )`(\w+\.\w+)`(?=,| \|)", PAGES["training.md"].split("## The run")[0], re.MULTILINE))
        == keys
    )
    (tmp_path / "c.toml").write_text(blocks("training.md", "toml")[0])
    assert config.read_config(tmp_path / "c.toml").data.train == str(tmp_path / "train.npz")


def test_every_public_name_loads_and_is_documented():
    for name in jq.__all__:
        assert getattr(jq, name).__doc__
        assert re.search(rf"`(jq\.)?{name}\b", "".join(PAGES.values())), name


def test_the_operator_table_is_up_to_date():
    assert PAGES["operators.md"] == operator_table.page(), "Run: python tests/operator_table.py"
