"""The healthy participants of two public tables, and sham diagnoses for them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

Cohort = tuple[pd.DataFrame, pd.DataFrame]
"""Features, and the confounds site, age, sex and head_size."""
EFFECT_SD = 0.6
EFFECT_FEATURES = 10
OASIS_SESSION_LENGTH = len("OAS1_0001_MR1")


def load_fcon1000(tables_directory: Path, with_euler: bool = False) -> Cohort:
    """Return thicknesses and volumes, averaged over the hemispheres, without head size and quality measures.

    `with_euler` adds FreeSurfer's Euler number, as a column `euler` beside the confounds.
    """
    table = pd.read_csv(tables_directory / "fcon1000.csv")
    features = table.drop(columns=["sub_id", "age", "sex", "site", "avg_en"])
    features = features.drop(columns=features.filter(regex="eTIV|IntraCranial|Holes").columns)
    features = (
        features.T.groupby(features.columns.str.replace("^(lh|rh|Left-|Right-)", "", regex=True)).mean().T
    )
    confounds = table[["site", "age"]].assign(sex=table["sex"].astype(str), head_size=table["eTIV"])
    confounds = confounds.assign(euler=table["avg_en"]) if with_euler else confounds
    return _drop_constant_and_duplicate(features, confounds)


def load_abide(tables_directory: Path, with_cases: bool = False) -> Cohort:
    """Return the controls. Head size is the supratentorial volume, since eTIV is often impossible.

    `with_cases` adds the participants with autism, and a column `is_case` beside the confounds.
    """
    directory = tables_directory / "abide1"
    features = pd.concat(
        [pd.read_csv(path, sep="\t", index_col=0) for path in sorted(directory.glob("*.tsv"))], axis=1
    )
    phenotypes = pd.read_csv(directory / "Phenotypic_V1_0b_preprocessed1.csv", index_col="FILE_ID")
    phenotypes = phenotypes[
        phenotypes.index.isin(features.index) & ((phenotypes["DX_GROUP"] == 2) | with_cases)
    ]
    features = features.loc[phenotypes.index]
    confounds = pd.DataFrame(
        {
            "site": phenotypes["SITE_ID"],
            "age": phenotypes["AGE_AT_SCAN"],
            "sex": phenotypes["SEX"].astype(str),
            "head_size": features["SupraTentorialVol"],
        }
    )
    confounds = confounds.assign(is_case=phenotypes["DX_GROUP"] == 1) if with_cases else confounds
    return _drop_constant_and_duplicate(
        features.drop(columns=["SupraTentorialVol", "IntraCranialVol"]), confounds
    )


def load_oasis1(tables_directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the cortical thicknesses of OASIS-1, and the phenotypes of the same scans."""
    features = pd.read_csv(tables_directory / "oasis1/antsThickness.csv")
    sessions = features.pop("Subject").str[:OASIS_SESSION_LENGTH]
    phenotypes = pd.read_csv(tables_directory / "oasis1/oasis.csv", index_col="Subject").loc[sessions]
    return features, phenotypes.reset_index()


def _drop_constant_and_duplicate(features: pd.DataFrame, confounds: pd.DataFrame) -> Cohort:
    return select_rows((features.loc[:, features.std() > 0], confounds), ~features.duplicated().to_numpy())


def select_rows(cohort: Cohort, rows: np.ndarray) -> Cohort:
    """Return the `rows` of `cohort`, given as indices or a mask, with a new index."""
    features, confounds = (table.iloc[rows].reset_index(drop=True) for table in cohort)
    return features, confounds


def select_large_sites(cohort: Cohort, min_size: int = 25) -> Cohort:
    """Return the participants of the sites that have at least `min_size` of them."""
    sites = cohort[1]["site"]
    return select_rows(cohort, (sites.map(sites.value_counts()) >= min_size).to_numpy())


def draw_participants(cohort: Cohort, rng: np.random.Generator, count: int = 180) -> Cohort:
    """Return `count` participants of `cohort`, drawn without replacement."""
    return select_rows(cohort, rng.permutation(len(cohort[0]))[:count])


def draw_small_sites(cohort: Cohort, rng: np.random.Generator, count: int = 50) -> Cohort:
    """Return `count` sites of 3 to 15 participants, each a random subset of a real site."""
    subsites = []
    for rows in cohort[1].groupby("site").indices.values():
        cuts = np.cumsum(rng.integers(3, 16, len(rows)))
        subsites += [
            chunk for chunk in np.split(rng.permutation(rows), cuts[cuts < len(rows)]) if len(chunk) >= 3
        ]
    subsites = [subsites[i] for i in rng.permutation(len(subsites))[:count]]
    features, confounds = select_rows(cohort, np.concatenate(subsites))
    return features, confounds.assign(site=np.repeat(np.arange(count), list(map(len, subsites))).astype(str))


def compute_normal_scores(values: pd.Series) -> np.ndarray:
    """Return the standardized ranks of `values`, so that a skewed variable still spreads the risk evenly."""
    return ((values.rank() - values.rank().mean()) / values.rank().std()).to_numpy()


def _draw_site_effects(confounds: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    codes, names = pd.factorize(confounds["site"])
    return rng.permutation(np.linspace(-1.7, 1.7, len(names)))[codes]


def _encode_sex(confounds: pd.DataFrame) -> np.ndarray:
    return np.where(confounds["sex"] == confounds["sex"].min(), 1.0, -1.0)


SHAMS: dict[str, Callable[[pd.DataFrame, np.random.Generator], np.ndarray]] = {
    "site": _draw_site_effects,
    "age": lambda confounds, rng: compute_normal_scores(confounds["age"]),
    "age, U-shaped": lambda confounds, rng: compute_normal_scores(confounds["age"]) ** 2,
    "sex": lambda confounds, rng: _encode_sex(confounds),
    "head size": lambda confounds, rng: compute_normal_scores(confounds["head_size"]),
    "site by age": lambda confounds, rng: (
        _draw_site_effects(confounds, rng) * compute_normal_scores(confounds["age"])
    ),
    "age by sex": lambda confounds, rng: compute_normal_scores(confounds["age"]) * _encode_sex(confounds),
}
HARDER_SHAMS: dict[str, Callable[[pd.DataFrame, np.random.Generator], np.ndarray]] = {
    "site by sex": lambda confounds, rng: _draw_site_effects(confounds, rng) * _encode_sex(confounds),
    "site by head size": lambda confounds, rng: (
        _draw_site_effects(confounds, rng) * compute_normal_scores(confounds["head_size"])
    ),
    "U-shaped age by sex": lambda confounds, rng: (
        (compute_normal_scores(confounds["age"]) ** 2 - 1) * _encode_sex(confounds)
    ),
    "site by age by sex": lambda confounds, rng: (
        _draw_site_effects(confounds, rng) * compute_normal_scores(confounds["age"]) * _encode_sex(confounds)
    ),
    "a step in age": lambda confounds, rng: np.sign(compute_normal_scores(confounds["age"])),
}


def draw_sham_risk(confounds: pd.DataFrame, kind: str, rng: np.random.Generator) -> np.ndarray:
    """Return the log odds of the sham diagnosis `kind`, with mean 0 and standard deviation 1.25."""
    risk = (SHAMS | HARDER_SHAMS)[kind](confounds, rng)
    return 1.25 * (risk - risk.mean()) / risk.std()


def draw_labels(risk: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random diagnosis whose log odds are `risk`."""
    return rng.random(len(risk)) < expit(risk)


def plant_effect(
    features: pd.DataFrame,
    labels: np.ndarray,
    rng: np.random.Generator,
    effect_sd: float = EFFECT_SD,
    feature_count: int = EFFECT_FEATURES,
) -> np.ndarray:
    """Return `features` with the cases lowered by `effect_sd` SDs in random columns that have no zero."""
    values = features.to_numpy(float, copy=True)
    affected_columns = rng.choice(np.flatnonzero((values != 0).all(0)), feature_count, replace=False)
    values[np.ix_(labels, affected_columns)] -= effect_sd * values[:, affected_columns].std(0)
    return values
