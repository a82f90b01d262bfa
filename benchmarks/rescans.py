"""Measure how many rescans and twins are detected from features alone, and how many other pairs are linked.

Usage: python benchmarks/rescans.py TABLES_DIR
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from cohorts import Cohort, load_abide, load_fcon1000, load_oasis1, select_rows

from bids_cad.cohort.similarity import find_similar_pairs

ORIGINAL_COUNT = 300
PAIR_COUNT = 30
DRAW_COUNT = 5
FEATURE_COUNTS = (8, 15, 30, 60, 110)
# The correlation of each feature's residuals within a pair, and whether the differences within a pair have
# the covariance of the features. Measurement noise is modelled as independent across features.
RELATIONS = {"rescan": (0.95, False), "identical twin": (0.8, True), "sibling": (0.5, True)}
OASIS_SUBJECT_LENGTH = len("OAS1_0001")
Pairs = set[tuple[int, int]]


def detect_pairs(cohort: Cohort) -> Pairs:
    """Return the pairs of row indices that the group level would link, each in increasing order."""
    pairs = find_similar_pairs(*cohort)
    return set(zip(pairs["first"], pairs["second"], strict=True))


def load_oasis1_rescans(tables_directory: Path) -> tuple[Cohort, Pairs]:
    """Return the cortical thicknesses of OASIS-1, and the pairs of rows that are of one participant."""
    features, phenotypes = load_oasis1(tables_directory)
    sessions = phenotypes["Subject"]
    confounds = phenotypes[["Age", "Gender", "eTIV"]].set_axis(["age", "sex", "head_size"], axis=1)
    rows_by_participant = sessions.groupby(sessions.str[:OASIS_SUBJECT_LENGTH]).indices
    rescans = {(int(rows[0]), int(rows[1])) for rows in rows_by_participant.values() if len(rows) == 2}
    return (features, confounds), rescans


def compute_confound_fit(cohort: Cohort) -> np.ndarray:
    """Return the least-squares prediction of the features from the confounds."""
    features, confounds = cohort
    design = pd.get_dummies(confounds).to_numpy(float)
    return design @ np.linalg.lstsq(design, features.to_numpy(float))[0]


def simulate_relatives(
    cohort: Cohort, relation: str, feature_count: int, rng: np.random.Generator
) -> tuple[Cohort, Pairs]:
    """Draw participants and features from `cohort`, and append a simulated `relation` for some participants.

    A relative has the confounds of the original. Returns the new cohort and its true pairs.
    """
    correlation, has_feature_covariance = RELATIONS[relation]
    features = cohort[0].sample(feature_count, axis=1, random_state=rng)
    fitted = compute_confound_fit((features, cohort[1]))
    residuals = features.to_numpy(float) - fitted
    order = rng.permutation(len(features))
    related_rows = order[:PAIR_COUNT]
    if has_feature_covariance:
        # These participants are not in the drawn cohort.
        differences = residuals[order[-PAIR_COUNT:]]
    else:
        differences = rng.normal(size=(PAIR_COUNT, feature_count)) * residuals.std(0)
    relative_residuals = correlation * residuals[related_rows] + np.sqrt(1 - correlation**2) * differences
    rows = np.concatenate([order[:ORIGINAL_COUNT], related_rows])
    features, confounds = select_rows((features.astype(float), cohort[1]), rows)
    features.iloc[ORIGINAL_COUNT:] = fitted[related_rows] + relative_residuals
    return (features, confounds), {(row, ORIGINAL_COUNT + row) for row in range(PAIR_COUNT)}


def measure_detection(cohorts: dict[str, Cohort]) -> pd.DataFrame:
    """Return the fraction of simulated pairs that are `detected` in each draw, and the other pairs' count."""
    records = []
    for name, cohort in cohorts.items():
        for relation in RELATIONS:
            for feature_count in FEATURE_COUNTS:
                for draw in range(DRAW_COUNT):
                    rng = np.random.default_rng(draw)
                    simulated, expected = simulate_relatives(cohort, relation, feature_count, rng)
                    actual = detect_pairs(simulated)
                    detected = len(actual & expected) / len(expected)
                    records.append((name, relation, feature_count, detected, len(actual - expected)))
    return pd.DataFrame(records, columns=["cohort", "relation", "feature_count", "detected", "other_pairs"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables_directory", type=Path)
    tables_directory = parser.parse_args().tables_directory

    oasis, rescans = load_oasis1_rescans(tables_directory)
    pairs = detect_pairs(oasis)
    print(
        f"OASIS-1 {oasis[0].shape}: {len(pairs & rescans)} of {len(rescans)} rescans, "
        f"{len(pairs - rescans)} other pairs"
    )
    cohorts = {
        "FCON1000": load_fcon1000(tables_directory),
        "ABIDE": load_abide(tables_directory, with_cases=True),
    }
    cohorts["ABIDE"][1].pop("is_case")
    for name, cohort in cohorts.items():
        print(f"{name} {cohort[0].shape}: {len(detect_pairs(cohort))} pairs")
    results = measure_detection(cohorts)
    table = results.pivot_table("detected", ["cohort", "relation"], "feature_count", sort=False)
    print(table.round(2).to_string())
    print(f"Other pairs in a simulated cohort: {results['other_pairs'].mean():.2f} on average")


if __name__ == "__main__":
    main()
