import json
import sys
from functools import partial
from importlib import import_module

import pytest

from esper.runs.provenance import code_fingerprint
from experiments import kept

SOURCE = '''"""A module."""
def widen(x, *, by=2, name=None):
    """A function."""
    return f"{name!r:>{by}} é" if name else x * by  # a comment


class Host:
    def forward(self, x):
        return [each for each in x if each is not None]


double = sorted([lambda x: 2 * x,
                 ], key=id)[0]
'''


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Return a function that writes a source into a new package, and imports both."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def imported(source):
        names.append(name := f"fingerprinted_{len(names)}")
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
        (tmp_path / name / "code.py").write_text(source, "utf-8")
        sys.path_importer_cache.pop(str(tmp_path), None)
        return import_module(name), import_module(f"{name}.code")

    yield imported
    for name in names:
        del sys.modules[name], sys.modules[f"{name}.code"]


def fingerprints(whole, module):
    parts = whole, module, module.double, partial(module.widen, 1), module.Host.forward
    return list(map(code_fingerprint, parts))


def test_a_fingerprint_changes_with_the_code_and_not_with_its_prose(package):
    first = fingerprints(*package(SOURCE))
    reworded = SOURCE.replace("A function", "Other words").replace("# a comment", "\n")
    assert fingerprints(*package(reworded)) == first
    changed = fingerprints(*package(SOURCE.replace("by=2", "by=2.0")))
    assert [a == b for a, b in zip(first, changed, strict=True)] == [False] * 4 + [True]


def test_a_fingerprint_is_the_same_in_every_python(package):
    assert code_fingerprint(package(SOURCE)[1], len) == "fa743ebdd947a5d4"


def test_kept_scores_say_when_other_or_unknown_code_made_them(package, tmp_path, capsys):
    path = tmp_path / "scores.json"
    path.write_text(json.dumps({"old": 1}))
    widen, edited = (package(each)[1].widen for each in (SOURCE, SOURCE.replace("by=2", "by=3")))
    for _ in range(2):
        assert kept.kept(path, {"new": partial(widen, 5)}) == {"new": 10}
    assert not capsys.readouterr().err
    jobs = dict.fromkeys(["old", "new", "newest"], partial(edited, 5))
    assert kept.kept(path, jobs) == {"old": 1, "new": 10, "newest": 15}
    assert "made by other code (1) and unknown code (1)" in capsys.readouterr().err
