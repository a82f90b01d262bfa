"""The simulation of Touvron et al. 2019, Figure 1: a misspecified age model leaves a site effect."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bids_cad.harmonization import HARMONIZERS

PARTICIPANT_COUNT = 10**6
NOISE_SD = 0.01
SITE_EFFECTS = {"DB1": 1.0, "DB2": -1.0}
# Whether the age effect is nonlinear, then the two databases' age half-ranges in training and in testing.
PANELS = {
    "a": (False, (1, 1), (1, 1)),
    "b": (True, (1, 1), (1, 1)),
    "c": (True, (1, 0.2), (1, 0.2)),
    "d": (True, (1, 0.2), (0.2, 1)),
}
# The paper's adjustment, and the default of bids-cad.
HARMONIZATIONS = ("glm", "shrink")
BIN_EDGES = np.linspace(-1.1, 0.5, 321)


def simulate_misspecification(seed: int) -> pd.DataFrame:
    """Return the adjusted feature's mean, SD and `density` over `BIN_EDGES`, per method, panel and site."""
    return pd.DataFrame(_iterate_result_rows(np.random.default_rng(seed)))


def _iterate_result_rows(rng: np.random.Generator) -> Iterator[dict[str, object]]:
    for panel, (is_nonlinear, training_ranges, test_ranges) in PANELS.items():
        training_set = _draw_sample(is_nonlinear, training_ranges, rng)
        x, confounds = _draw_sample(is_nonlinear, test_ranges, rng)
        for name in HARMONIZATIONS:
            harmonizer = HARMONIZERS[name]().fit(*training_set)
            adjusted = harmonizer.transform(x, confounds) - harmonizer.mean_
            for database, values in zip(SITE_EFFECTS, np.split(adjusted, 2), strict=True):
                density = np.histogram(values, BIN_EDGES)[0] / len(values) / np.diff(BIN_EDGES)
                summary = {"mean": values.mean(), "sd": values.std(), "density": density}
                yield {"harmonization": name, "panel": panel, "database": database, **summary}


def _draw_sample(
    is_nonlinear: bool, age_half_ranges: tuple[float, ...], rng: np.random.Generator
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the feature and the confounds of half of each database, for either training or testing."""
    site = np.repeat([0, 1], PARTICIPANT_COUNT // 2)
    age = rng.uniform(-1, 1, PARTICIPANT_COUNT) * np.array(age_half_ranges)[site]
    x = (4 - (age + 1) ** 2 if is_nonlinear else -age) + np.array(list(SITE_EFFECTS.values()))[site]
    return (x + rng.normal(0, NOISE_SD, PARTICIPANT_COUNT))[:, None], pd.DataFrame({"site": site, "age": age})
