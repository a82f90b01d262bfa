"""Find the subject directories of FreeSurfer and FastSurfer, and the participant and session of each."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath

from bids_cad.cohort.scans.contrast import is_named_enhanced
from bids_cad.cohort.scans.discovery import (
    Scan,
    filter_scans,
    get_natural_sort_key,
    has_one_session,
    list_subjects,
)
from bids_cad.cohort.tables.participants import IdMatcher, Key, parse_scan_id
from bids_cad.config import ScanFilter, Settings
from bids_cad.errors import MissingInputError

log = logging.getLogger(__name__)
# Subjects that come with FreeSurfer, and hidden directories.
IGNORED_DIRECTORIES = re.compile(r"fsaverage.*|cvs_avg35.*|bert|V1_average|[lr]h\.EC_average|\..*")
LONGITUDINAL_INFIX = ".long."
SESSION_ENTITY = re.compile(r"_ses-([^_.]+)")
# In sub-002_S_0295 the number belongs to the ID. In sub-01_recon, what follows the label does not.
ID_NUMBER = re.compile(r"_\d{3}")
# recon-all logs its arguments at the start, and its input lies in a directory named after the workflow.
LOG_HEADER_LINE_COUNT = 100
WORKFLOW_NAME = re.compile(r"/sub_[^\W_]+_ses_([^/_]+)_wf/")
PREPROCESSED_IMAGE = "anat/sub-*_desc-preproc_T1w.*"


@dataclass(frozen=True)
class Recons:
    """The subject directories in `roots`, for the dataset in `bids_dir`."""

    roots: tuple[Path, ...]
    bids_dir: Path

    @classmethod
    def from_settings(cls, settings: Settings) -> Recons:
        """Return the recons under `settings.derivatives`, or else under the dataset's derivatives."""
        explicit_roots = [
            directory / name
            for directory in settings.derivatives
            for name in ("", "freesurfer", "fastsurfer", "sourcedata/freesurfer")
        ]
        default_roots = (
            path
            for pattern in ("freesurfer*", "*/sourcedata/freesurfer", "fastsurfer*")
            for path in sorted((settings.bids_dir / "derivatives").glob(pattern, case_sensitive=False))
        )
        roots = tuple(filter(_has_recons, explicit_roots)) or tuple(filter(_has_recons, default_roots))
        return cls(roots, settings.bids_dir)

    def list_scans(self, scan_filter: ScanFilter) -> list[Scan]:
        """Return a scan for each participant and session in `scan_filter`, with the directory as its path."""
        if not self.roots:
            raise MissingInputError(
                "No FreeSurfer results (sub-*/stats/aseg.stats) were found under --derivatives or in "
                f"{self.bids_dir / 'derivatives/freesurfer'}."
            )
        scans = [
            scan
            for subject in sorted(self._scans_by_subject, key=get_natural_sort_key)
            for scan in self._list_subject_scans(subject)
        ]
        if averages := [scan for scan in scans if not scan.session and SESSION_ENTITY.search(scan.path.name)]:
            log.warning(
                "%d FreeSurfer subjects, such as %s, were made from the average of several sessions, so no "
                "session's values are joined to them. For single visits, run fMRIPrep with "
                "--subject-anatomical-reference sessionwise.",
                len(averages),
                averages[0].path,
            )
        return filter_scans(scans, scan_filter, f"subject directory in {self.roots[0]}")

    def find_directory(self, subject: str, session: str | None) -> Path | None:
        """Return the subject directory of `subject` and `session`, or None.

        A directory without a session label matches if the participant has only one session.
        """
        directories = {scan.session: Path(scan.path) for scan in self._list_subject_scans(subject)}
        if session in directories:
            return directories[session]
        return directories.get(None) if has_one_session(self.bids_dir, subject) else None

    @cached_property
    def _scans_by_subject(self) -> dict[str, list[Scan]]:
        """A scan for each directory, by participant label as the dataset spells it."""
        matcher = IdMatcher(list_subjects(self.bids_dir) if self.roots else [])
        scans_by_subject = defaultdict(list)
        for root in self.roots:
            paths = [path for path in root.glob("*/") if not IGNORED_DIRECTORIES.fullmatch(path.name)]
            paths.sort(key=get_natural_sort_key)
            keys = [_parse_name(path.name, matcher.known_labels) for path in paths]
            labels = matcher.match([label for label, _ in keys], root)
            for path, label, (_, session) in zip(paths, labels, keys, strict=True):
                scans_by_subject[label].append(Scan(PurePath(path), label, session))
        return dict(scans_by_subject)

    def _list_subject_scans(self, subject: str) -> list[Scan]:
        """Return one subject directory for each session of `subject`, in the order of the session labels."""
        candidates = []
        for scan in self._scans_by_subject.get(subject, []):
            directory = Path(scan.path)
            # The base of the longitudinal stream is an average, whatever its name.
            if (directory / "stats").is_dir() and not (directory / "base-tps").exists():
                is_average = scan.session and (
                    "-" in scan.session
                    or _is_session_average(directory, self.bids_dir, subject, scan.session)
                )
                candidates.append(replace(scan, session=None) if is_average else scan)
            for path in sorted(directory.glob("ses-*/stats"), key=get_natural_sort_key):
                session = path.parent.name.removeprefix("ses-").partition("_")[0].partition(".")[0]
                candidates.append(Scan(PurePath(path.parent), subject, session))
        # A cross-sectional run is preferred: the longitudinal stream has seen the participant's later scans.
        candidates.sort(
            key=lambda scan: (is_named_enhanced(scan.path.name), LONGITUDINAL_INFIX in scan.path.name)
        )
        by_session: dict[str | None, Scan] = {}
        for scan in candidates:
            by_session.setdefault(scan.session, scan)
        if len(by_session) > 1:
            # If a participant has session directories, the one without a session label is their average.
            by_session.pop(None, None)
        return [by_session[session] for session in sorted(by_session, key=get_natural_sort_key)]


def _parse_name(name: str, bids_subjects: set[str]) -> Key:
    """Return the participant and session labels in the directory `name`. Underscores stay in the ID."""
    name = name.partition(LONGITUDINAL_INFIX)[0] or name
    entity = SESSION_ENTITY.search(name, 1)
    label, session = parse_scan_id(name[: entity.start()] if entity else name)
    bids_label = label.partition("_")[0]
    if name.startswith("sub-") and (bids_label in bids_subjects or not ID_NUMBER.search(label)):
        label = bids_label
    return label, entity[1] if entity else session


def _has_recons(root: Path) -> bool:
    return any(
        next(root.glob(f"*/{session_pattern}stats/aseg.stats"), None) for session_pattern in ("", "ses-*/")
    )


def _is_session_average(recon_directory: Path, bids_directory: Path, subject: str, session: str) -> bool:
    """Return whether `recon_directory`, although named for `subject` and `session`, averages sessions.

    Unless it is run session by session, fMRIPrep 25.2 merges a participant's T1w images, and names the
    FreeSurfer subject after the session of the first. `bids_directory` is the raw dataset, whose images may
    be absent.
    """
    subjects_directory = recon_directory.parent
    is_in_derivative = subjects_directory.parts[-2:] == ("sourcedata", "freesurfer")
    if is_in_derivative:
        # A merged image keeps the entities that its sources share.
        output_directory = subjects_directory.parents[1] / f"sub-{subject}"
        if any(output_directory.glob(f"ses-{session}/{PREPROCESSED_IMAGE}")):
            return False
        if any(output_directory.glob(PREPROCESSED_IMAGE)):
            return True
    if has_one_session(bids_directory, subject):
        return False
    if workflow_sessions := _read_workflow_sessions(recon_directory):
        return workflow_sessions != session
    # With neither outputs nor a log, only a recon of another session indicates a sessionwise run.
    return is_in_derivative and len(list(subjects_directory.glob(f"sub-{subject}_ses-*"))) == 1


def _read_workflow_sessions(recon_directory: Path) -> str | None:
    """Return the sessions of the fMRIPrep workflow that ran recon-all, such as "pre-post", if one did."""
    log_path = recon_directory / "scripts" / "recon-all.log"
    if not log_path.is_file():
        return None
    with log_path.open(encoding="utf-8", errors="replace") as lines:
        match = WORKFLOW_NAME.search("".join(islice(lines, LOG_HEADER_LINE_COUNT)))
    return match[1] if match else None
