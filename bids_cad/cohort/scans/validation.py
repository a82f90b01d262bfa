"""Run the official BIDS validator on the names and metadata of the selected scans only.

The validator cannot filter by participant, and it rejects tables that bids-cad accepts, so it runs on a copy
of those files. The copy has placeholders for the images, so that a corrupt image fails only its own scan.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.scans.metadata import parse_suffix
from bids_cad.errors import BidsCadError, InvalidDatasetError

# The copy also has the sidecars of scans that were not selected.
IGNORED_ISSUE_CODES = {"SIDECAR_WITHOUT_DATAFILE"}
MAX_LISTED_ERROR_COUNT = 10


def validate_dataset(root: Path, scans: list[Scan], scratch_directory: Path) -> None:
    """Raise InvalidDatasetError if `scans` in `root` are not valid BIDS.

    The temporary copy is made in `scratch_directory`.
    """
    with tempfile.TemporaryDirectory(dir=scratch_directory) as temporary_directory:
        copy_root = Path(temporary_directory) / "bids"
        _copy_metadata(root, scans, copy_root)
        command = [sys.executable, "-c", "from bids_validator_deno import cli; cli()"]
        result = subprocess.run(
            [*command, "--format", "json", "--ignoreNiftiHeaders", "--ignoreWarnings", copy_root],
            env=os.environ | {"DENO_DIR": f"{temporary_directory}/deno", "DENO_NO_UPDATE_CHECK": "1"},
            capture_output=True,
        )
    try:
        issues = json.loads(result.stdout)["issues"]["issues"]
    except ValueError as error:
        message = result.stderr.decode(errors="replace")[-500:]
        raise BidsCadError(
            f"The BIDS validator did not run ({message}). Try --skip-bids-validation."
        ) from error
    errors = [
        f"  {issue.get('location', '')}: {issue['code']} {issue.get('subCode', '')}".rstrip()
        for issue in issues
        if issue["severity"] == "error" and issue["code"] not in IGNORED_ISSUE_CODES
    ]
    if errors:
        lines = [f"{root} is not valid BIDS:", *errors[:MAX_LISTED_ERROR_COUNT]]
        if len(errors) > MAX_LISTED_ERROR_COUNT:
            lines.append(f"  and {len(errors) - MAX_LISTED_ERROR_COUNT} more")
        lines.append("Correct these errors, or use --skip-bids-validation.")
        raise InvalidDatasetError("\n".join(lines))


def _copy_metadata(root: Path, scans: list[Scan], copy_root: Path) -> None:
    """Write the description and sidecars of `root`, and placeholders for `scans`, to `copy_root`."""
    for scan in scans:
        (copy_root / scan.path).parent.mkdir(parents=True, exist_ok=True)
        (copy_root / scan.path).write_bytes(b"image")
    directories = {directory for scan in scans for directory in scan.path.parents}
    suffixes = {parse_suffix(scan.path.name) for scan in scans}
    sidecars = [
        path
        for directory in directories
        for suffix in suffixes
        for path in (root / directory).glob(f"*{suffix}.json")
    ]
    for path in [root / "dataset_description.json", *sidecars]:
        if path.is_file() and not path.name.startswith("."):
            shutil.copyfile(path, copy_root / path.relative_to(root))
