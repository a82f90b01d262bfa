import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

from bids_cad.cli.main import main
from bids_cad.evaluation import repeats
from bids_cad.execution.workers import WORKER_ENVIRONMENT
from bids_cad.imaging.nifti import to_image
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.heads import simulate_scan
from bids_cad.simulate.participants import Participant

# The pytest-xdist workers start after this module is imported, and inherit the environment.
os.environ.update(WORKER_ENVIRONMENT)
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
# A small cohort gets up to 60 repeats by default. For speed, analyses in the test process get fewer.
MAX_DEFAULT_REPEATS = repeats.MAX_DEFAULT_REPEATS
repeats.MAX_DEFAULT_REPEATS = 3


@pytest.fixture
def default_repeats(monkeypatch):
    """Restore the product's limit on the default number of repeats."""
    monkeypatch.setattr(repeats, "MAX_DEFAULT_REPEATS", MAX_DEFAULT_REPEATS)


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of the public scans and tables, or skip the test if it is absent."""
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("The public scans and tables are not beside the checkout, in shared/data.")
    return path


@pytest.fixture(scope="session")
def head():
    """Return a simulated 2 mm head as a NIfTI image."""
    participant = Participant(0, "sub-01", age=60, sex="F", site=0, severity=0, years_to_add=0, source=None)
    return to_image(simulate_scan(participant, SimulationConfig(sites=1))[0])


@pytest.fixture(scope="session")
def browser():
    """Return a context manager that opens an HTML file in Chromium, and yields the page.

    It fails if the page logs a message, opens a dialog, requests a resource, overflows the viewport
    horizontally, or has an image that is broken or lacks alternative text.
    """
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        assert not os.environ.get("CI"), "CI must have Chromium."
        pytest.skip("Chromium is not installed.")

    @contextmanager
    def open_page(path):
        events = []

        def record_request(request):
            if not request.url.startswith("data:") and not request.is_navigation_request():
                events.append(request.url)

        with sync_playwright() as playwright:
            chromium = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
            page = chromium.new_page(offline=True)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda payload: events.append(str(payload)))
            page.on("request", record_request)
            page.goto(path.as_uri())
            for width in (360, 1280):
                page.set_viewport_size({"width": width, "height": 720})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
            yield page
        assert events == []

    return open_page


@pytest.fixture
def run(tmp_path, capsys):
    """Return a function that runs the command in this process, on `tmp_path/bids` and `tmp_path/out`.

    The function returns the exit code, and stdout followed by stderr.
    """

    def run_main(*options):
        exit_code = main([str(tmp_path / "bids"), str(tmp_path / "out"), *map(str, options)])
        return exit_code, "".join(capsys.readouterr())

    return run_main
