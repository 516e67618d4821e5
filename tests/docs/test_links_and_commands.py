"""What the pages point to exists, and the commands that they show are accepted."""

import re
import shlex
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from esper.cli.arguments import EVAL, GROW, TRAIN, prepare
from esper.config.presets import options
from scripts.install import EXTRAS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("ex*/**/*.md")])
COMMANDS = {"esper-train": TRAIN, "esper-eval": EVAL, "esper-grow": GROW}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    titles = [found[n + 1].content for n, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """Those within the project, each as a path and an anchor."""
    for token in tokens(page):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and "://" not in target:
            name, _, anchor = unquote(target).partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def commands(page):
    for token in tokens(page):
        if token.type == "code_inline" or (token.type == "fence" and token.info == "sh"):
            for line in token.content.replace("\\\n", " ").splitlines():
                if re.match(r"(esper-\w+|make|python|pip) ", line):
                    yield shlex.split(line.partition(" > ")[0], comments=True)


@each_page
def test_links_lead_somewhere(page):
    assert [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ] == []


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    assert set(ROOT.glob("docs/*.md")) <= {path for path, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/images/*")) <= {path for page in PAGES for path, _ in links(page)}


@each_page
def test_commands_are_accepted(page, monkeypatch):
    monkeypatch.setattr("esper.cli.arguments.require_plugin", lambda *_: None)
    for program, *arguments in commands(page):
        if program in COMMANDS and "--help" not in arguments:
            check_settings(COMMANDS[program], arguments)
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        elif arguments[0] == "-m" and arguments[1].startswith("experiments"):
            module = ROOT / arguments[1].replace(".", "/")
            assert module.with_suffix(".py").is_file() or (module / "__main__.py").is_file()
        elif program == "pip" and (extras := re.search(r"\.\[(.+)\]", arguments[-1])):
            assert set(extras[1].split(",")) <= set(EXTRAS["all"])


def check_settings(command, arguments):
    # Left out: a placeholder such as DIR, and an experiment's file, which the reader writes.
    given = [each for each in arguments if not re.search(r"=[A-Z]+$|^experiment=.*yaml$", each)]
    prepare(given, command)
    if "--config-dir" not in given:
        presets = [each.removeprefix("preset=") for each in given if each.startswith("preset=")]
        assert set(presets) <= set(options("preset"))
