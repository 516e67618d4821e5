"""Every script in examples/ runs as it stands, and ends in its verdict."""

import runpy
from pathlib import Path

import pytest

from tests.support import needs_data

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_it_ends_in_a_verdict(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    verdict = " ".join(capsys.readouterr().out.splitlines()[-4:])
    has_twin = "ungrown" in verdict and "(95%: " in verdict
    assert has_twin != ("Nothing grew" in verdict) and "nan" not in verdict
