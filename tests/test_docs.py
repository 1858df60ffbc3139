"""The examples in the docs run, and the docs list what the product has."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import config_page
import operator_table
import pytest

import jqsim as jq
from jqsim.training.config import reading as config

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("error::jqsim.QuantizationWarning", "error:No weight of this model")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    exec(compile(code, page, "exec"), {})


def test_the_linen_script_is_a_float_script_with_three_more_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = blocks("linen.md", "python")[0].splitlines()
    kept = [line for line in lines if not line.endswith("# Added.")]
    assert len(lines) - len(kept) == 3
    exec("\n".join(kept), {})


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(jq.__path__, "jqsim.") if "__main__" not in module.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


def test_the_config_page_is_up_to_date():
    assert PAGES["config.md"] == config_page.page(), "Run: python tools/config_page.py"


def test_the_configs_shown_and_shipped_are_valid(tmp_path):
    shown = [text for page in PAGES for text in blocks(page, "toml") if text.startswith("[model]")]
    for text in [*shown, *(path.read_text() for path in ROOT.glob("configs/*.toml"))]:
        (tmp_path / "c.toml").write_text(text)
        assert config.read_config(tmp_path / "c.toml").format_version == 1
    assert shown


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?:docs/)?([\w-]+\.md)?(?:#([\w-]+))?\)", text):
            headings = re.findall(r"^#+ (.*)", PAGES[name or page], re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)], (
                page,
                anchor,
            )


def test_every_public_name_loads_and_is_documented():
    for name in jq.__all__:
        assert getattr(jq, name).__doc__
        assert re.search(rf"`(jq\.)?{name}\b", PAGES["api.md"]), name


def test_the_operator_table_is_up_to_date():
    assert PAGES["operators.md"] == operator_table.page(), "Run tools/operator_table.py, as its first line says."
