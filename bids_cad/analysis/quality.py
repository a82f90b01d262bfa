"""The cohort's scans, ranked by their quality measures."""

from pathlib import Path, PurePath

import pandas as pd
from scipy.stats import median_abs_deviation

from bids_cad.cohort.columns.names import ACQUISITION_COLUMNS
from bids_cad.derivatives.scan import ScanFiles

# Lower values are worse.
RANKING_MEASURES = ["contrast_to_noise", "template_correlation"]
LISTED_MEASURES = [*RANKING_MEASURES, "coverage", "cut_area_mm2", "turn_degrees", *ACQUISITION_COLUMNS]


def rank_scans_by_quality(cohort_table: pd.DataFrame, output_directory: Path) -> pd.DataFrame:
    """Return the quality measures of the scans in `cohort_table`, with those that failed first.

    The rest are sorted by `z`, the lower of the `RANKING_MEASURES` in robust standard deviations.
    """
    rows = []
    for participant in cohort_table.dropna(subset="scan").itertuples():
        files = ScanFiles(output_directory, PurePath(participant.scan))
        if files["qc"].is_file():
            rows.append(
                files.read_qc()
                | {"participant_id": participant.participant_id, "included": participant.included}
            )
    table = pd.DataFrame(rows).reindex(columns=["participant_id", "included", "passed", *LISTED_MEASURES])
    measures = table[RANKING_MEASURES].astype(float).dropna(axis=1, how="all")
    robust_sd = pd.Series(
        {name: median_abs_deviation(values.dropna(), scale="normal") for name, values in measures.items()},
        dtype=float,
    )
    table["z"] = ((measures - measures.median()) / robust_sd.where(robust_sd > 0)).min(axis=1)
    return table.sort_values(["passed", "z"], kind="stable", na_position="first")
