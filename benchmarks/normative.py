"""The calibration of the normative model on held-out FCON1000 controls, and a comparison with PCNtoolkit.

Usage: python benchmarks/normative.py TABLES_DIRECTORY [--peer-python PYTHON] [--peer-step N]
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from cohorts import Cohort, load_abide, select_rows

from bids_cad.normative.model import NormativeModel, compute_cohort_deviations
from bids_cad.splitting import make_splitter

VENTRICLES = r"(Lateral-Ventricle|Inf-Lat-Vent|(3rd|4th)-Ventricle)$"
CALIBRATION_COUNT = 20
MIN_NEW_SITE_SIZE = 40


def load_controls(tables_directory: Path) -> Cohort:
    """Return FCON1000's measures of each hemisphere, without the head size and the quality measures."""
    table = pd.read_csv(tables_directory / "fcon1000.csv")
    features = table.drop(columns=["sub_id", "age", "sex", "site", "avg_en"])
    features = features.drop(columns=features.filter(regex="eTIV|IntraCranial|Holes").columns)
    confounds = table[["site", "age"]].assign(sex=table["sex"].astype(str), head_size=table["eTIV"])
    return features.loc[:, features.std() > 0], confounds


def assign_folds(confounds: pd.DataFrame, seed: int) -> np.ndarray:
    """Return five folds that are stratified by site."""
    labels = np.random.default_rng(seed).random(len(confounds)) < 0.5
    return make_splitter("outer", seed).assign_folds(confounds, labels)


def compute_held_out_z(cohort: Cohort, seed: int) -> pd.DataFrame:
    """Return every control's out-of-fold z-scores, as in deviations.tsv."""
    features, confounds = cohort
    rows = np.arange(len(features))
    folds = assign_folds(confounds, seed)
    _, z = compute_cohort_deviations(features.to_numpy(float), confounds, rows >= 0, rows, folds)
    return pd.DataFrame(z, columns=features.columns)


def summarize_calibration(z: pd.DataFrame, confounds: pd.DataFrame) -> dict[str, str]:
    """Return the percentage of `z` past 1.96, overall and in groups, and the errors of its shape.

    An error is a mean distance from 5%. That of the sites weights them by their size.
    """
    is_past = 100 * (z.abs() > 1.96).astype(float).where(z.notna())
    thirds = pd.qcut(confounds["age"].rank(method="first"), 3, labels=False)
    by_site = is_past.mean(axis=1).groupby(confounds["site"]).mean()
    winsorized = z.clip(-5, 5)

    def format_thirds(table: pd.DataFrame) -> str:
        return " ".join(f"{rate:.1f}" for rate in table.mean(axis=1).groupby(thirds).mean())

    return {
        "all": f"{is_past.mean().mean():.2f}",
        "age thirds": format_thirds(is_past),
        "ventricles, age thirds": format_thirds(is_past.filter(regex=VENTRICLES)),
        "sites": f"{by_site.min():.1f} to {by_site.max():.1f}",
        "sites in 4 to 6": f"{by_site.between(4, 6).sum()} of {len(by_site)}",
        "site error": f"{confounds['site'].map(by_site - 5).abs().mean():.2f}",
        "feature error": f"{(is_past.mean() - 5).abs().mean():.2f}",
        "|skew|": f"{winsorized.skew().abs().mean():.2f}",
        "|kurtosis|": f"{winsorized.kurt().abs().mean():.2f}",
    }


def score_new_sites(cohort: Cohort) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the z-scores and confounds of each large site, left out and calibrated from some controls."""
    features, confounds = cohort
    X = features.to_numpy(float)
    rng = np.random.default_rng(0)
    tables = []
    for rows in confounds.groupby("site").indices.values():
        if len(rows) >= MIN_NEW_SITE_SIZE:
            drawn, scored = np.split(rng.permutation(rows), [CALIBRATION_COUNT])
            model = NormativeModel.fit(np.delete(X, rows, 0), confounds.drop(index=rows))
            model = model.add_sites(model.estimate_site_terms(X[drawn], confounds.iloc[drawn]))
            z = model.compute_z_scores(X[scored], confounds.iloc[scored])
            tables.append(pd.DataFrame(z, scored, features.columns))
    z = pd.concat(tables)
    return z, confounds.loc[z.index]


def compare_with_peer(cohort: Cohort, python: Path, step: int) -> dict[str, dict[str, str]]:
    """Fit both tools to half of each site, on the ventricles and every `step`th other feature."""
    features, confounds = cohort
    is_chosen = features.columns.str.contains(VENTRICLES.replace("(", "(?:"))
    is_chosen |= (np.arange(features.shape[1]) % step == 0) & (features != 0).mean().gt(0.95).to_numpy()
    features = features.loc[:, is_chosen]
    is_test = confounds.sample(frac=1, random_state=0).groupby("site").cumcount().sort_index() % 2 == 1
    (X, train_confounds), (test_X, test_confounds) = (
        select_rows((features, confounds), rows.to_numpy()) for rows in (~is_test, is_test)
    )
    start = time.process_time()
    model = NormativeModel.fit(X.to_numpy(float), train_confounds)
    z = pd.DataFrame(model.compute_z_scores(test_X.to_numpy(float), test_confounds), columns=X.columns)
    results = {f"bids-cad, {X.shape[1]} features": (z, time.process_time() - start)}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        train_confounds.join(X).to_csv(directory / "train.csv", index=False)
        test_confounds.join(test_X).to_csv(directory / "test.csv", index=False)
        for kind in ("warped", "gaussian"):
            script = Path(__file__).with_name("normative_peer.py")
            subprocess.run([python, script, directory, kind], check=True, stdout=subprocess.DEVNULL)
            seconds = json.loads((directory / "time.json").read_text())
            results[f"PCNtoolkit, {kind}"] = pd.read_csv(directory / "z.csv"), seconds
    return {
        name: summarize_calibration(z, test_confounds) | {"seconds": f"{seconds:.2f}"}
        for name, (z, seconds) in results.items()
    }


def main() -> None:
    """Print the percentages of z-scores past 1.96."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables_directory", type=Path)
    parser.add_argument("--peer-python", type=Path, help="the Python of an environment with PCNtoolkit")
    parser.add_argument("--peer-step", type=int, default=1, help="compare on one feature in this many")
    arguments = parser.parse_args()
    cohort = load_controls(arguments.tables_directory)
    cohorts = {"FCON1000": cohort, "ABIDE I": load_abide(arguments.tables_directory)}
    for count in (30, 100):
        rows = cohort[1].index[cohort[1]["site"].isin(["Beijing_Zang", "Oulu", "ICBM"])]
        cohorts[f"FCON1000, {count} at 3 sites"] = select_rows(
            cohort, np.random.default_rng(0).permutation(rows)[:count]
        )
    results = {
        name: summarize_calibration(compute_held_out_z(candidate, 0), candidate[1])
        for name, candidate in cohorts.items()
    }
    results["FCON1000, new sites"] = summarize_calibration(*score_new_sites(cohort))
    if arguments.peer_python:
        results |= compare_with_peer(cohort, arguments.peer_python, arguments.peer_step)
    print(pd.DataFrame(results).T.fillna("").to_string())


if __name__ == "__main__":
    main()
