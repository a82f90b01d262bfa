"""Which scans are still to be processed, from which files, and with which registration backend."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.scans.preprocessed import find_preprocessed
from bids_cad.cohort.statuses import (
    FINISHED_STATUS,
    NOT_PROCESSED_STATUS,
    PENDING_STATUS,
    ScanState,
    ScanStatus,
)
from bids_cad.config import Settings
from bids_cad.derivatives.scan import (
    ALGORITHM_VERSION,
    ScanFiles,
    compute_fingerprint,
    read_directory_version,
)
from bids_cad.errors import BadDataError, UsageError

log = logging.getLogger(__name__)
# For a 1 mm head on one core, as docs/benchmarks.md measures it.
SCAN_SECONDS = {"torch": 35, "fsl": 750}


@dataclass(frozen=True, eq=False)
class ScanJob:
    """A scan whose derivatives are missing or out of date."""

    scan: Scan
    source: Path
    """The raw image."""
    reused: dict[str, Path]
    """The files from --derivatives that replace processing steps, by kind."""
    files: ScanFiles
    fingerprint: dict[str, Any]
    """What the scan's record will hold once the job has finished."""


def resolve_registration_backend(
    settings: Settings,
    scans: list[Scan],
    default_backend: str = "torch",
    default_algorithm: int = ALGORITHM_VERSION,
) -> Settings:
    """Return `settings` with `registration` and `algorithm` filled in from the existing derivatives.

    Without --registration, the backend is the one that processed `scans`, so that a forgotten option
    overwrites nothing. The algorithm version is kept too, so that an upgrade neither reprocesses scans nor
    mixes two versions. `default_backend` and `default_algorithm` apply if there are no derivatives.
    """
    records = [record for scan in scans if (record := ScanFiles(settings.output_dir, scan.path).fingerprint)]
    backends = sorted({record["registration"] for record in records}) or [default_backend]
    if len(backends) > 1 and not settings.registration:
        raise UsageError(
            f"The scans in {settings.output_dir} were registered by {' and '.join(backends)}, whose results "
            "differ. Choose one with --registration, and the other scans will be processed again."
        )
    backend = settings.registration or backends[0]
    versions = [record["algorithm"] for record in records if record["registration"] == backend]
    algorithm = max(versions, default=0) or read_directory_version(settings.output_dir) or default_algorithm
    if algorithm > ALGORITHM_VERSION:
        raise UsageError(f"A later bids-cad processed the scans in {settings.output_dir}. Upgrade this one.")
    return dataclasses.replace(settings, registration=backend, algorithm=algorithm)


def find_pending_jobs(settings: Settings, scans: list[Scan]) -> tuple[list[ScanJob], dict[Scan, str]]:
    """Return a job for each of `scans` that is not finished, and the error message of each unreadable one."""
    assert settings.registration
    jobs = []
    read_errors = {}
    for scan in scans:
        source = settings.bids_dir / scan.path
        files = ScanFiles(settings.output_dir, scan.path)
        try:
            reused = find_preprocessed(settings.derivatives, settings.bids_dir, scan)
            fingerprint = compute_fingerprint(source, settings.registration, reused, settings.algorithm)
        except BadDataError as error:
            read_errors[scan] = str(error)
        except OSError as error:
            read_errors[scan] = _format_read_error(error, source)
        else:
            if not files.is_finished(fingerprint):
                jobs.append(ScanJob(scan, source, reused, files, fingerprint))
    if settings.derivatives and (raw_names := [job.files.name for job in jobs if not job.reused]):
        log.warning(
            "--derivatives has no preprocessed image, mask or tissue maps for %d of %d scans, such as %s. "
            "They are processed from the raw image.",
            len(raw_names),
            len(scans),
            raw_names[0],
        )
    return jobs, read_errors


def has_earlier_version(settings: Settings) -> bool:
    """Return whether the resolved `settings` need scans of a version that this release cannot process."""
    return settings.algorithm is not None and settings.algorithm < ALGORITHM_VERSION


def check_scans_can_be_processed(settings: Settings, scans: list[Scan]) -> None:
    """Raise UsageError if one of `scans` is unfinished, and the output directory has an earlier version."""
    if has_earlier_version(settings):
        require_current_version(settings, find_pending_jobs(settings, scans)[0])


def require_current_version(settings: Settings, jobs: list[ScanJob]) -> None:
    """Raise UsageError if one of `jobs` needs an earlier version of the processing, or would replace one."""
    assert settings.algorithm
    versions = [min(settings.algorithm, job.files.version) for job in jobs]
    refused_names = [
        job.files.name for job, version in zip(jobs, versions, strict=True) if version < ALGORITHM_VERSION
    ]
    if not refused_names:
        return
    origin = "The model was trained on" if settings.model else f"{settings.output_dir} holds"
    upgrade_step = (
        "train the model again in a new output directory, or process these scans with the release that "
        "trained it"
        if settings.model
        else "run this command with a new output directory, where every scan is processed again"
    )
    raise UsageError(
        f"{origin} scans from version {min(versions)} of the processing. This bids-cad runs only version "
        f"{ALGORITHM_VERSION}, and versions are never mixed, so it cannot process {len(refused_names)} of "
        f"the scans, such as {refused_names[0]}. To upgrade, {upgrade_step}. To use only the finished scans, "
        "run `group --no-process` or `participant --reports-only`."
    )


def _format_read_error(error: OSError, source: Path) -> str:
    path = Path(error.filename or source)
    hint = "" if path.exists() else " It is a broken link: with DataLad, `datalad get` it."
    return f"{'The file' if path == source else path} cannot be read ({error.strerror}).{hint}"


def collect_statuses(
    settings: Settings, scans: list[Scan], read_errors: dict[Scan, str], unfinished: dict[Scan, ScanStatus]
) -> dict[Scan, ScanStatus]:
    """Return the status of each of `scans`.

    A scan with a message in `read_errors` has failed. Otherwise its status is the one in `unfinished`,
    or else the one that its record gives: a record also marks an invalid image, which is not retried.
    """
    statuses = {}
    for scan in scans:
        files = ScanFiles(settings.output_dir, scan.path)
        if scan in read_errors:
            statuses[scan] = ScanStatus(ScanState.FAILED, read_errors[scan])
        elif scan in unfinished:
            statuses[scan] = unfinished[scan]
        elif files.is_bad:
            statuses[scan] = ScanStatus(ScanState.FAILED, " ".join(files.read_qc()["reasons"]))
        else:
            statuses[scan] = FINISHED_STATUS
    return statuses


def get_scan_statuses(settings: Settings, scans: list[Scan]) -> dict[Scan, ScanStatus]:
    """Return the status of each of `scans`, without processing any."""
    jobs, read_errors = find_pending_jobs(settings, scans)
    if not settings.no_process:
        require_current_version(settings, jobs)
    job_status = NOT_PROCESSED_STATUS if settings.no_process else PENDING_STATUS
    return collect_statuses(settings, scans, read_errors, {job.scan: job_status for job in jobs})


def format_processing_cost(scan_count: int, settings: Settings) -> str:
    """Return a sentence with the estimated time to process `scan_count` scans."""
    core_count = min(settings.resources.nprocs, max(scan_count, 1))
    minutes = math.ceil(scan_count * SCAN_SECONDS[settings.registration or "torch"] / core_count / 60)
    return (
        f"{scan_count} scans are to be processed: about {minutes} min on {core_count} cores, "
        "if they are 1 mm heads."
    )
