"""These tests run real commands, containers and schedulers. Each file has a make target of its own."""

import shutil
import tempfile
from pathlib import Path

import pytest
from commands import GROUP, SIMULATE, Study, hash_files, run_command


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An uninterrupted run. The teardown checks that no test has modified its input dataset."""
    directory = tmp_path_factory.mktemp("reference") / "étude de Zoë"
    study = Study(directory / "données brutes", directory / "résultats")
    run_command("bids-cad-simulate", study.bids, *SIMULATE)

    def snapshot_dataset():
        return hash_files(study.bids), {path: path.stat().st_mtime_ns for path in study.bids.rglob("*")}

    initial_snapshot = snapshot_dataset()
    study.run(*GROUP, "--nprocs", 2)
    yield study
    assert snapshot_dataset() == initial_snapshot


@pytest.fixture(scope="module")
def world_writable_directory():
    """A temporary directory that any user can write to, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@pytest.fixture
def copy_without(reference, tmp_path):
    """Return a function that copies the reference's output, except its analysis and some participants."""

    def copy_reference(*participant_labels):
        ignore = shutil.ignore_patterns("group", *(f"sub-{label}*" for label in participant_labels))
        return Study(
            reference.bids, shutil.copytree(reference.out, tmp_path / "mes résultats", ignore=ignore)
        )

    return copy_reference
