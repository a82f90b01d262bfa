"""Inputs past a size limit are refused before the work that they would need."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_cad import evaluate, size_limits
from bids_cad.cohort.tables.files import read_text
from bids_cad.errors import BadDataError

# The address space is capped after the imports, at too little for any of the inputs.
CAPPED_SCRIPT = """
import resource, sys
import numpy as np, psutil
from bids_cad import evaluate
from bids_cad.cli.main import main
import bids_cad.workflows.group
limit_bytes = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
for shape in [(100_001, 1000), (1000, 200_001), (10_001, 10_000)]:
    try:
        evaluate(np.broadcast_to(np.float32(0), shape), np.arange(shape[0]) % 2)
    except ValueError as error:
        print(error)
for name in ["rows.tsv", "cells.tsv"]:
    print(main([".", "../out", "group", "--features", name, "--dry-run"]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_oversized_inputs_are_refused_under_a_memory_cap(tmp_path, monkeypatch):
    (directory := tmp_path / "bids").mkdir()
    (directory / "rows.tsv").write_text("id\ta\n" + "s1\t0\n" * 1_000_001)
    with (directory / "cells.tsv").open("w") as file:
        file.writelines(["s1" + "\t0" * 99_999 + "\n"] * 1002)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    command = [sys.executable, "-c", CAPPED_SCRIPT]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    (directory / "cells.tsv").unlink()
    assert result.returncode == 0, result.stderr
    participants, columns, cells, *exit_codes = result.stdout.splitlines()
    assert "100,001 participants, and the limit is 100,000" in participants
    assert "200,001 columns, and the limit is 200,000" in columns
    assert "with 10,000 columns, it may have 10,000 rows" in cells
    assert exit_codes == ["65", "65"]
    assert "rows.tsv has more rows than the limit of 1,000,000" in result.stderr
    assert "cells.tsv has more cells than the limit of 100,000,000" in result.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_row_limit_is_inclusive_with_any_line_ending(tmp_path, monkeypatch, newline):
    monkeypatch.setattr(size_limits, "MAX_ROW_COUNT", 30)
    (path := tmp_path / "table.csv").write_text("id,a\n" + "s1,0\n" * 30, newline=newline)
    assert read_text(path).count("s1") == 30
    path.write_text("id,a\n" + "s1,0\n" * 31, newline=newline)
    with pytest.raises(BadDataError, match="more rows than the limit of 30"):
        read_text(path)


@pytest.mark.parametrize(
    ("level_counts", "message"),
    [
        ({"site": 501}, "501 sites, and the limit is 500"),
        ({"site": 100, "job": 21, "town": 7}, r"site \(100 levels\), job \(21 levels\), .* has 12,000 terms"),
    ],
)
def test_evaluate_refuses_too_many_levels(level_counts, message):
    rows = np.arange(1002)
    confounds = pd.DataFrame({name: (rows % count).astype(str) for name, count in level_counts.items()})
    with pytest.raises(BadDataError, match=message):
        evaluate(np.zeros((len(rows), 1)), rows % 2, confounds)


def test_the_command_refuses_too_many_sites_and_participants(tmp_path, monkeypatch, run):
    (tmp_path / "bids").mkdir()
    rows = "".join(
        f"sub-{row}\t{('control', 'patient')[row % 2]}\ts{row // 2}\t0.{row}\n" for row in range(1002)
    )
    (tmp_path / "bids/participants.tsv").write_text("participant_id\tgroup\tsite\tprobability\n" + rows)
    options = ["group", "--predictions", "participants.tsv", "--dry-run"]
    exit_code, output = run(*options)
    assert (exit_code, "501 sites, and the limit is 500" in output) == (65, True), output
    monkeypatch.setattr(size_limits, "MAX_PARTICIPANT_COUNT", 1001)
    exit_code, output = run(*options)
    assert (exit_code, "1,002 participants, and the limit is 1,001" in output) == (65, True), output
