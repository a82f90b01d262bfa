"""Compare the harmonizers by the 40/40/20 protocol of Touvron et al. 2019, or ComBatGam with neuroHarmonize.

Usage: python benchmarks/harmonization.py TABLES_DIR {protocol,agreement}

`agreement` needs neuroHarmonize, which `make bench` installs.
"""

import sys
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.ensemble import ExtraTreesClassifier
from threadpoolctl import threadpool_limits

from bids_cad.audit import predictability as protocol
from bids_cad.audit.learners import fit_and_predict
from bids_cad.harmonization import HARMONIZERS, ComBat, ComBatGam

REPEATS = 20


def _run_repeat(cohort: cohorts.Cohort, method: str, repeat: int) -> dict[str, float]:
    features, confounds = cohort
    adjust = HARMONIZERS[method]().fit
    result: dict[str, float] = {}
    rng = np.random.default_rng(repeat)
    site = pd.factorize(confounds["site"])[0]
    set_indices = protocol.split_audit_sets(confounds, rng)
    is_train = set_indices == protocol.LEARN
    is_test = set_indices == protocol.TEST
    for name, values in (("site", features.to_numpy(float)), ("noise", rng.normal(size=features.shape))):
        x = protocol.adjust_features(values, confounds, set_indices, adjust)
        predictions = {
            kind: fit_and_predict(kind, x[is_train], site[is_train], x[is_test], rng)
            for kind in protocol.LEARNER_KINDS
        }
        if name == "site":
            trees = ExtraTreesClassifier(class_weight="balanced", min_samples_leaf=2, random_state=repeat)
            predictions["extra trees"] = trees.fit(x[is_train], site[is_train]).predict(x[is_test])
        result |= {
            f"{name}, {kind}": protocol.compute_balanced_accuracy(site[is_test], predicted)
            for kind, predicted in predictions.items()
        }
    labels = rng.random(len(site)) < 1 / 3
    planted = cohorts.plant_effect(features, labels, rng)
    set_indices[labels] = protocol.TEST
    x = protocol.adjust_features(planted, confounds, set_indices, adjust)[
        :, (planted != features.to_numpy()).any(0)
    ]
    cases = x[labels]
    controls = x[~labels & (set_indices != protocol.ADJUST)]
    result["effect, d"] = np.mean(
        (controls.mean(0) - cases.mean(0)) / np.sqrt((controls.var(0) + cases.var(0)) / 2)
    )
    scores = protocol.predict_diagnosis(planted, confounds, labels, adjust, [repeat])
    return result | {
        f"effect, {score.learner}": score.value for score in scores if score.confound == "diag-std"
    }


def run_protocol(tables_directory: Path) -> None:
    """Print how well site and a planted effect are predicted after each harmonization."""
    for name, load in (("FCON1000", cohorts.load_fcon1000), ("ABIDE controls", cohorts.load_abide)):
        cohort = cohorts.select_large_sites(load(tables_directory))
        print(f"{name}: {cohort[0].shape}, chance {1 / cohort[1]['site'].nunique():.3f}")
        results = {
            method: pd.DataFrame(
                Parallel(-1)(delayed(_run_repeat)(cohort, method, repeat) for repeat in range(REPEATS))
            )
            for method in HARMONIZERS
        }
        rows = {method: table.mean() for method, table in results.items()}
        rows |= {
            f"SE of shrink - {name}": (results["shrink"] - results[name]).sem() for name in ("combat", "glm")
        }
        print(pd.DataFrame(rows).T.round(3).to_string(), flush=True)


def run_agreement(tables_directory: Path) -> None:
    """Print the difference from neuroHarmonize's output, per feature."""
    from neuroHarmonize import harmonizationLearn

    features, confounds = cohorts.select_large_sites(cohorts.load_fcon1000(tables_directory))
    x = features.iloc[:, ::4].to_numpy(float)
    confounds = confounds[["site", "age", "sex"]]
    reference_confounds = confounds.rename(columns={"site": "SITE"}).astype({"sex": int})
    reference, second_reference = (
        harmonizationLearn(x, reference_confounds, smooth_terms=["age"])[1] for _ in range(2)
    )
    gam = ComBatGam(keep_covariates=True).fit_transform(x, confounds)
    linear = ComBat(keep_covariates=True).fit_transform(x, confounds)
    for name, values in {
        "ComBatGam": gam,
        "a second neuroHarmonize run": second_reference,
        "ComBat": linear,
        "no adjustment": x,
    }.items():
        rms = np.sqrt(((values - reference) ** 2).mean(0)) / x.std(0)
        print(f"  RMS difference in SDs from {name}: median {np.median(rms):.3f}, largest {rms.max():.3f}")


if __name__ == "__main__":
    with threadpool_limits(1):
        {"protocol": run_protocol, "agreement": run_agreement}[sys.argv[2]](Path(sys.argv[1]))
