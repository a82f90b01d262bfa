"""The demographics of each site, as in Table 1 of Touvron et al. 2019."""

import pandas as pd

from bids_cad.design_matrix import SITE, is_continuous
from bids_cad.tasks import BINARY, PredictionTask

ALL_SITES = "All"


def summarize_demographics(
    participants: pd.DataFrame, confound_names: list[str], task: PredictionTask = BINARY
) -> pd.DataFrame:
    """Return a row for each stratum of `task` in the whole cohort and at each site.

    `participants` has the columns `site`, `label` and `confound_names`. A continuous confound gives its
    mean and standard deviation, and a categorical one the count of each level.
    """
    names = [name for name in confound_names if name != SITE]
    participants = participants.assign(label=task.stratify(participants["label"].to_numpy(float)))
    sites = list(participants.groupby(SITE)) if participants[SITE].nunique() > 1 else []
    rows = []
    for site, site_participants in [(ALL_SITES, participants), *sites]:
        for label, group in site_participants.groupby("label"):
            row = {SITE: site, "group": task.stratum_names[int(label)], "n": len(group)}
            for name in names:
                if is_continuous(participants[name]):
                    row |= {f"{name}_mean": group[name].mean(), f"{name}_sd": group[name].std()}
                else:
                    levels = sorted(participants[name].unique())
                    row |= {f"{name}_{level}": int((group[name] == level).sum()) for level in levels}
            rows.append(row)
    return pd.DataFrame(rows)
