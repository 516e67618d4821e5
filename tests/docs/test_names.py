"""The names, arguments and settings that the docs show exist in the package as it is imported."""

import ast
import inspect
import pkgutil
import re
from functools import reduce

import pytest

import esper
from esper.config.schema import leaves
from tests.docs.test_links_and_commands import PAGES, ROOT, tokens

REFERENCE = ROOT / "docs/python.md"
# The changelog also names what has been removed.
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
each_page = pytest.mark.parametrize(
    "page", CURRENT_PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


def inline_code(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def reference_entries():
    """Return the text under each heading of the reference, by name, without the integrations."""
    text = REFERENCE.read_text("utf-8").partition("\n## esper.integrations")[0]
    entries = re.findall(r"^##+ (?:esper\.)?(\S+)\n(.*?)(?=^##|\Z)", text, re.MULTILINE | re.DOTALL)
    return dict(entries)


def public(name):
    return reduce(getattr, name.split("."), esper)


def test_the_reference_has_an_entry_for_each_public_name():
    assert {name for name in reference_entries() if "." not in name} == set(esper.__all__)


def test_each_entry_of_the_reference_exists_and_takes_the_arguments_shown():
    shown, missing = {}, {}
    for name, text in reference_entries().items():
        documented = public(name)
        if signature := re.match(r"\n`(\w+\(.*\))`\n", text):
            arguments = ast.parse(f"def {signature[1]}: ...").body[0].args
            shown[name] = {node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)}
            if unknown := shown[name] - inspect.signature(documented).parameters.keys():
                missing[name] = unknown
    assert "policy" in shown["grow"] and missing == {}


@each_page
def test_the_names_in_a_pages_text_exist_and_take_its_keywords(page):
    for code in inline_code(page):
        found = re.fullmatch(r"(?:esper\.|(?=TrainingConfig\.))([\w.]+)(?:\((.*)\))?", code)
        if not found or code.startswith("esper.integrations"):  # those need an extra
            continue
        named = pkgutil.resolve_name(f"esper.{found[1]}")
        if keywords := re.findall(r"(\w+)=", found[2] or ""):
            inspect.signature(named).bind_partial(**dict.fromkeys(keywords))


@each_page
def test_the_settings_in_a_pages_text_exist(page):
    settings = [f"{name}." for name in leaves(esper.TrainingConfig)]
    sections = "|".join({name.split(".")[0] for name in settings if name.count(".") > 1})
    mentions = (re.match(rf"(?:{sections})(?:\.\w+)+(?![\w(])", code) for code in inline_code(page))
    keys = {f"{found[0]}." for found in mentions if found and found[0] != "policy.pt"}
    # A key may be a whole section, or lie inside a setting that is a mapping, such as kwargs.
    assert [
        key
        for key in keys
        if not any(key.startswith(name) or name.startswith(key) for name in settings)
    ] == []
