"""The cohort of an analysis: its participants, each with one scan, and the excluded participants."""

import dataclasses
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.variables import FAMILY
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.statuses import Exclusion
from bids_cad.config import CohortConfig
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.design_matrix import SITE
from bids_cad.splitting import encode_groups
from bids_cad.tasks import PredictionTask


@dataclass(frozen=True)
class Cohort:
    """`table` has a row for every participant. The other lists and frames cover the included ones."""

    columns: CohortConfig
    """With the defaults, and the columns that the screen found, filled in."""
    task: PredictionTask
    table: pd.DataFrame
    """The content of cohort.tsv."""
    exclusions: dict[int, Exclusion]
    """The exclusion of each participant whose scan was not selected, by the row of `table`."""
    scans: list[Scan]
    files: list[ScanFiles]
    """The derivatives of `scans`. Empty if the analysis needs none."""
    features: pd.DataFrame
    """NaN where a cell is missing. eTIV is a confound, and never a feature."""
    quality: pd.DataFrame
    """The measured noise, sharpness and motion. It has no columns if the analysis reads no images."""
    scores: pd.DataFrame
    """A column for each model in --predictions."""
    clinical: pd.DataFrame
    """The columns of --clinical."""
    class_names: dict[str, str]
    """The names of the target's numeric codes, from the `Levels` in its table's sidecar."""
    pending_count: int
    """In a dry run, the number of scans that are still to be processed."""
    origins: list[str]
    """The programs that computed each participant's features. Empty if there are no features."""
    is_simulated: bool
    roles: pd.DataFrame
    """The content of columns.tsv."""
    omitted: pd.DataFrame
    """Confounds that the screen found and that are not balanced. NaN where a value is missing."""
    suspects: pd.DataFrame
    """Columns that may be confounds. NaN where a value is missing."""

    def select_rows(self, rows: np.ndarray) -> Cohort:
        """Return a copy that includes only the included participants in the boolean mask `rows`."""
        table = self.table.astype({"reason": object})
        table.loc[table.index[table["included"]][~rows], ["included", "reason"]] = False, ""
        return dataclasses.replace(
            self,
            table=table,
            scans=list(compress(self.scans, rows)),
            files=list(compress(self.files, rows)),
            features=self.features[rows].reset_index(drop=True),
            quality=self.quality[rows].reset_index(drop=True),
            scores=self.scores[rows].reset_index(drop=True),
            clinical=self.clinical[rows].reset_index(drop=True),
            origins=list(compress(self.origins, rows)),
            omitted=self.omitted[rows].reset_index(drop=True),
            suspects=self.suspects[rows].reset_index(drop=True),
        )

    @property
    def included(self) -> pd.DataFrame:
        """The rows of `table` for the included participants, indexed from 0."""
        return self.table[self.table["included"]].reset_index(drop=True)

    @property
    def labels(self) -> np.ndarray:
        """The included participants' labels, as `task` has them."""
        return self.included["label"].to_numpy(self.task.label_type)

    @property
    def groups(self) -> np.ndarray:
        """An integer for each included participant. Participants who share one must share a fold."""
        family_ids = self.included[FAMILY]
        return encode_groups(family_ids, len(family_ids))

    @property
    def confounds(self) -> pd.DataFrame:
        """The site, if there is one, and the other confounds of the included participants."""
        site_names = [SITE] if self.columns.site else []
        return self.included[[*site_names, *(self.columns.confounds or ())]]

    @property
    def qc_outcomes(self) -> pd.DataFrame:
        """The columns `site`, `label` and `failed`, for labelled participants whose scan was assessed.

        A continuous label is replaced by its half.
        """
        failed_rows = [row for row, exclusion in self.exclusions.items() if exclusion.is_quality_failure]
        has_failed = self.table.index.isin(failed_rows)
        is_assessed = (self.table["included"] | has_failed) & self.table["label"].notna()
        outcomes = self.table[[SITE, "label"]].assign(failed=has_failed)[is_assessed]
        return outcomes.assign(label=self.task.stratify(outcomes["label"].to_numpy(float)).astype(int))
