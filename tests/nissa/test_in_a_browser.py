import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

import esper
from tests.support import tiny_config

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for envs in (2, 3):
        esper.train(tiny_config(n_envs=envs), run_dir=folder / f"envs={envs}", quiet=True)
    return folder


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser.new_page(viewport={"width": 1500, "height": 950})
        browser.close()


@pytest.fixture
def tensorboard(sweep):
    options = ["--logdir", sweep, "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line)))
        finally:
            server.terminate()


def test_the_report_shows_its_table_and_pictures_and_fetches_nothing(sweep, page):
    address, requests = esper.report(sweep, quiet=True).as_uri(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    assert page.locator("tr").count() == 5  # two ranks and their difference, with headings
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 4 and min(widths) > 0
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_tensorboard_opens_on_the_result_and_has_a_row_of_hparams_for_each_job(tensorboard, page):
    page.goto(tensorboard)
    expect(page.locator("card-view").first).to_contain_text("1_gain")
    assert page.request.get(f"{tensorboard}data/runs").json() == ["envs=2", "envs=3"]
    page.goto(f"{tensorboard}#images")
    expect(page.locator("tf-image-loader img").first).to_be_visible()
    page.goto(f"{tensorboard}#hparams")
    rows = page.locator("tf-hparams-table-view vaadin-grid-cell-content", has_text="envs=")
    expect(rows).to_have_count(2)
