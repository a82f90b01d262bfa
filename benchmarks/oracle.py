"""Measure the confounding that the overlap weights leave. Each score is its sham diagnosis's true log odds.

Usage: python benchmarks/oracle.py TABLES_DIR
"""

import sys
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd

from bids_cad.audit import deconfounded_auc

DRAW_COUNT = 100


def main(tables_directory: Path) -> None:
    rng = np.random.default_rng(0)
    rows = []
    fcon1000 = cohorts.load_fcon1000(tables_directory)
    abide = cohorts.load_abide(tables_directory)
    for kind in cohorts.SHAMS | cohorts.HARDER_SHAMS:
        for _ in range(DRAW_COUNT):
            cohorts_by_name = {
                "FCON1000": fcon1000,
                "ABIDE controls": abide,
                "180 participants": cohorts.draw_participants(fcon1000, rng),
            }
            for name, (_, confounds) in cohorts_by_name.items():
                risk = cohorts.draw_sham_risk(confounds, kind, rng)
                auc = deconfounded_auc(cohorts.draw_labels(risk, rng), risk, confounds)
                rows.append((kind, name, auc.value, auc.low > 0.5))
    means = (
        pd.DataFrame(rows, columns=["kind", "cohort", "auc", "signal"])
        .groupby(["kind", "cohort"], sort=False)
        .mean()
    )
    print(
        (means["auc"].map("{:.3f}".format) + means["signal"].map(" ({:.0%})".format))
        .unstack(sort=False)
        .to_string()
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
