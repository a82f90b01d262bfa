"""The permutation test: its family-wise error under shams, and its results and speed against nilearn's.

Usage: python benchmarks/permutations.py TABLES_DIRECTORY [--draws N]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from cohorts import (
    HARDER_SHAMS,
    SHAMS,
    Cohort,
    draw_labels,
    draw_participants,
    draw_sham_risk,
    load_abide,
    load_fcon1000,
    select_rows,
)
from nilearn.mass_univariate import permuted_ols
from scipy.ndimage import gaussian_filter

from bids_cad.univariate.effects import PERMUTATION_COUNT, compute_feature_effects
from bids_cad.univariate.linear_model import LinearModel
from bids_cad.univariate.permutation import draw_contrasts, run_permutation_test

SHAM_PERMUTATION_COUNT = 400
VOXEL_PERMUTATION_COUNT = 500


def draw_sham_study(cohort: Cohort, kind: str, has_twins: bool, rng: np.random.Generator) -> tuple:
    """Return features, labels, confounds and families. Twins share a label, and correlate at about 0.8."""
    count = 90 if has_twins else 180
    features, confounds = draw_participants(cohort, rng, count)
    labels = draw_labels(draw_sham_risk(confounds, kind, rng), rng)
    groups = np.repeat(np.arange(count), 2 if has_twins else 1)
    features, confounds = select_rows((features, confounds), groups)
    if has_twins:
        features += 0.4 * features.std().to_numpy() * rng.normal(size=features.shape)
    return features, labels[groups], confounds, groups


def measure_error_rates(
    cohort: Cohort, kinds: list[str], has_twins: bool, draw_count: int
) -> dict[str, float]:
    """Return the percentage of shams with any discovery, and that of features with an uncorrected one."""
    rng = np.random.default_rng(0)
    rows = []
    for draw in range(draw_count):
        study = draw_sham_study(cohort, kinds[draw % len(kinds)], has_twins, rng)
        is_significant = (
            compute_feature_effects(*study, draw, SHAM_PERMUTATION_COUNT).filter(regex="^p") < 0.05
        )
        rows.append({"p": is_significant["p"].mean(), **is_significant[["p_fdr", "p_fwe"]].any()})
    return (100 * pd.DataFrame(rows).mean()).round(1).to_dict()


def compare_with_nilearn(
    values: np.ndarray, labels: np.ndarray, confounds: pd.DataFrame, count: int
) -> dict[str, float]:
    """Return the CPU seconds of both tests with `count` permutations, and the differences of the results."""
    start = time.process_time()
    model = LinearModel.build(labels, confounds)
    contrasts = draw_contrasts(model, labels, confounds, np.arange(len(labels)), count, 0)
    result = run_permutation_test(contrasts, [model.compute_unit_residuals(values)])
    p_values = result.p_values
    middle = time.process_time()
    reference = permuted_ols(
        labels[:, None].astype(float),
        values,
        model.nuisance_basis,
        model_intercept=False,
        n_perm=count,
        random_state=0,
    )
    end = time.process_time()
    reference_p_values = 10 ** -reference["logp_max_t"][0]
    return {
        "seconds": middle - start,
        "nilearn seconds": end - middle,
        "speed-up": (end - middle) / (middle - start),
        "max t difference": np.abs(model.convert_to_t(result.statistics) - reference["t"][0]).max(),
        "max p difference": np.abs(p_values - reference_p_values).max(),
        "t threshold": model.convert_to_t(np.array(result.threshold)),
        "nilearn t threshold": np.quantile(reference["h0_max_t"], 0.95),
        "discoveries": (p_values < 0.05).sum(),
        "nilearn discoveries": (reference_p_values < 0.05).sum(),
    }


def main() -> None:
    """Print the comparisons with nilearn, and then the error rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables_directory", type=Path)
    parser.add_argument("--draws", type=int, default=700, help="shams in each row")
    arguments = parser.parse_args()
    features, confounds = load_abide(arguments.tables_directory, with_cases=True)
    labels = confounds.pop("is_case").to_numpy()
    rng = np.random.default_rng(0)
    rows = np.flatnonzero(confounds["site"].isin(["NYU", "USM", "UM_1"]))[::3][:120]
    voxels = gaussian_filter(rng.normal(size=(len(rows), 40, 40, 40)), (0, 1.3, 1.3, 1.3), mode="wrap")
    voxels[labels[rows], :6, :6, :6] -= voxels.std()
    comparisons = {
        "ABIDE I": compare_with_nilearn(features.to_numpy(float), labels, confounds, PERMUTATION_COUNT),
        "64,000 voxels": compare_with_nilearn(
            voxels.reshape(len(rows), -1), labels[rows], confounds.iloc[rows], VOXEL_PERMUTATION_COUNT
        ),
    }
    print(pd.DataFrame(comparisons).astype(float).round(4).to_string(), flush=True)
    for name, load in (("FCON1000", load_fcon1000), ("ABIDE I", load_abide)):
        cohort = load(arguments.tables_directory)
        for title, kinds, has_twins in (
            ("shams", SHAMS, False),
            ("harder shams", HARDER_SHAMS, False),
            ("shams in twins", SHAMS, True),
        ):
            print(
                name, title, measure_error_rates(cohort, list(kinds), has_twins, arguments.draws), flush=True
            )


if __name__ == "__main__":
    main()
