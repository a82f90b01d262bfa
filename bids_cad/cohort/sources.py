"""The sources of an analysis's participants: scans, FreeSurfer directories, or the rows of tables."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import PurePath

import pandas as pd

from bids_cad.cohort.freesurfer.recons import Recons
from bids_cad.cohort.logs import suppress_log
from bids_cad.cohort.phenotypes.lookup import Phenotypes
from bids_cad.cohort.phenotypes.visit_codes import get_visit_sort_key
from bids_cad.cohort.phenotypes.where import Condition
from bids_cad.cohort.scans.contrast import is_named_enhanced
from bids_cad.cohort.scans.discovery import (
    Scan,
    filter_scans,
    find_all_scans,
    get_natural_sort_key,
    has_one_session,
    list_subjects,
    log_enhanced_scans,
)
from bids_cad.cohort.tables.features import FeatureTables
from bids_cad.cohort.tables.participants import Key, format_participant_id
from bids_cad.cohort.tables.predictions import Scores, read_predictions
from bids_cad.config import ScanFilter, Settings
from bids_cad.size_limits import check_participant_count


class Sources:
    """The scans and the tables of an analysis.

    Attributes:
        scans: The images; failing that, the FreeSurfer directories; failing that, the rows of a table.
        enhanced: The contrast-enhanced `scans`, which are excluded.
        missing_reason: The exclusion reason of a participant who has phenotypes and is not in `scans`.
        recons: The FreeSurfer results.
        features: The feature tables, if there are any.
        scores: The scores from --predictions, by subject and session, if there are any.
        phenotypes: The participants' values, for each of `scans`.
    """

    def __init__(self, settings: Settings, as_written: bool = False) -> None:
        """Read the inputs that `settings` names. With `as_written`, no table's sidecar or unit is applied."""
        self._settings = settings
        self._as_written = as_written
        self.recons = Recons.from_settings(settings)
        self.missing_reason = "No T1w scan."
        self.enhanced: set[Scan] = set()
        self.features: FeatureTables | None = None
        self.scores: Scores | None = None
        scans = self._find_scans()
        self._read_tables(scans or [])
        self.scans = self._list_table_rows() if scans is None else scans
        self._sessions_by_subject: dict[str, set[str | None]] = defaultdict(set)
        for scan in self.scans:
            self._sessions_by_subject[scan.subject].add(scan.session)
        check_participant_count(len(self._sessions_by_subject))
        self.phenotypes = self._read_phenotypes(self.scans, self.scans)
        if settings.columns.where:
            self.phenotypes.select_visits(self._evaluate_condition)

    def find_row[T](self, rows: Mapping[Key, T], scan: Scan) -> T | None:
        """Return the entry of `rows` for `scan`, or None.

        An entry without a session applies to a participant who has only one session.
        """
        if (row := rows.get((scan.subject, scan.session))) is not None:
            return row
        if self._settings.analysis_config.needs_scans:
            is_only_session = has_one_session(self._settings.bids_dir, scan.subject)
        else:
            is_only_session = len(self._sessions_by_subject[scan.subject]) == 1
        return rows.get((scan.subject, None)) if is_only_session else None

    def _find_scans(self) -> list[Scan] | None:
        """Return the images or the FreeSurfer directories, or None if the analysis reads only tables."""
        settings = self._settings
        scans = None
        if settings.analysis_config.features == "freesurfer":
            scans = self.recons.list_scans(settings.selection)
        if settings.analysis_config.needs_scans:
            scans, self.enhanced = find_all_scans(settings.bids_dir, settings.selection)
        elif scans is not None:
            self.missing_reason = "No FreeSurfer results."
            self.enhanced = {scan for scan in scans if is_named_enhanced(scan.path.name)}
            log_enhanced_scans([scan for scan in scans if scan in self.enhanced])
        return scans

    def _read_tables(self, scans: list[Scan]) -> None:
        """Read the feature tables and the predictions, matching their IDs to the dataset and to `scans`."""
        tables = self._settings.tables
        known_keys: list[Key] = [(subject, None) for subject in list_subjects(self._settings.bids_dir)]
        known_keys += [(scan.subject, scan.session) for scan in scans]
        if tables.feature_files:
            self.features = FeatureTables(
                tables.feature_files, tables.id_column, known_keys, self._as_written
            )
            known_keys += self.features.rows
        if tables.predictions:
            self.scores = read_predictions(tables.predictions, tables.id_column, known_keys)

    def _list_table_rows(self) -> list[Scan]:
        """Return the rows of the feature tables, or else of the predictions, as scans."""
        if self.features:
            self.missing_reason = "Not in the feature tables."
            return _convert_keys_to_scans(self.features.rows, self._settings.selection)
        predictions_path = self._settings.tables.predictions
        assert predictions_path and self.scores is not None
        self.missing_reason = f"Not in {predictions_path.name}."
        return _convert_keys_to_scans(self.scores, self._settings.selection)

    def _evaluate_condition(self, scan_indices: list[int], visits: list[Scan]) -> pd.Series:
        """Return whether each of `visits`, which belong to the scans at `scan_indices`, meets --where."""
        where = self._settings.columns.where
        assert where
        # The first reading of these tables has already logged their warnings.
        with suppress_log():
            phenotypes = self._read_phenotypes(visits, [self.scans[index] for index in scan_indices])
        return Condition(where, phenotypes).is_met

    def _read_phenotypes(self, scans: list[Scan], feature_scans: list[Scan]) -> Phenotypes:
        """Return the phenotypes of `scans`, joined to the feature tables' rows for `feature_scans`."""
        feature_cells = None
        descriptions = None
        if self.features:
            rows = [self.find_row(self.features.rows, scan) for scan in feature_scans]
            feature_cells = self.features.cells.reindex(rows)
            descriptions = self.features.descriptions
        settings = self._settings
        return Phenotypes(
            settings.bids_dir, scans, settings.tables, feature_cells, descriptions, self._as_written
        )


def _convert_keys_to_scans(keys: Collection[Key], scan_filter: ScanFilter) -> list[Scan]:
    """Return a scan for each of `keys` that passes `scan_filter`, in natural order.

    If a participant has rows for sessions, the row without a session is their average, and is skipped.
    """
    subjects_with_sessions = {subject for subject, session in keys if session}
    scans = []
    for subject, session in keys:
        if session or subject not in subjects_with_sessions:
            name = format_participant_id(subject) + (f"_ses-{session}" if session else "")
            scans.append(Scan(PurePath(name), subject, session))
    scans.sort(
        key=lambda scan: (
            get_natural_sort_key(format_participant_id(scan.subject)),
            get_visit_sort_key(scan.session),
        )
    )
    return filter_scans(scans, scan_filter, "row of the tables")
