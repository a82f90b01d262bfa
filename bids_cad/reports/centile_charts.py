"""The coordinates of centile charts. The pages draw them as SVG, which is fast and prints sharply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from bids_cad.normative.model import NormativeModel

CENTILES = (2.5, 25, 50, 75, 97.5)
AGE_COUNT = 24
# The plot area, in the units of the SVG's view box.
X_RANGE = (46, 214)
Y_RANGE = (98, 4)
MARGIN = 0.08


@dataclass(frozen=True)
class CentileChart:
    """The bands and the median are lists of points. A tick is a position and its label."""

    name: str
    outer_band: str
    inner_band: str
    median: str
    marker: tuple[float, float]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def build_centile_charts(
    norms: NormativeModel,
    confounds: pd.DataFrame,
    age_name: str,
    age_range: Sequence[float],
    features: pd.Series,
    columns: Mapping[str, int],
) -> list[CentileChart]:
    """Return a chart against `age_name` for each of `columns`, the indices of some features in `norms`.

    The centiles span `age_range`, for controls who otherwise have the one row of `confounds`. The marker is
    that participant's value in `features`.
    """
    age = float(confounds[age_name].iloc[0])
    ages = np.linspace(age_range[0], age_range[1], AGE_COUNT)
    grid = confounds.iloc[[0] * AGE_COUNT].assign(**{age_name: ages})
    centiles = norms.compute_centiles(ndtri(np.divide(CENTILES, 100)), grid, list(columns.values()))
    x_limits = _pad_limits([*age_range, age])
    x = np.interp(ages, x_limits, X_RANGE)
    charts = []
    for name, curves in zip(columns, np.moveaxis(centiles, 2, 0), strict=True):
        if not np.isfinite(curves).all():
            continue
        y_limits = _pad_limits([curves.min(), curves.max(), features[name]])
        points = [
            [f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True)]
            for y in np.interp(curves, y_limits, Y_RANGE)
        ]
        charts.append(
            CentileChart(
                name,
                " ".join(points[0] + points[4][::-1]),
                " ".join(points[1] + points[3][::-1]),
                " ".join(points[2]),
                (_scale(age, x_limits, X_RANGE), _scale(features[name], y_limits, Y_RANGE)),
                _list_ticks(x_limits, X_RANGE),
                _list_ticks(y_limits, Y_RANGE),
            )
        )
    return charts


def _pad_limits(values: Sequence[float]) -> tuple[float, float]:
    margin = MARGIN * (np.ptp(values) or 1)
    return min(values) - margin, max(values) + margin


def _scale(value: float, limits: tuple[float, float], positions: tuple[int, int]) -> float:
    return round(float(np.interp(value, limits, positions)), 1)


def _list_ticks(limits: tuple[float, float], positions: tuple[int, int]) -> list[tuple[float, str]]:
    ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(*limits)
    return [
        (_scale(tick, limits, positions), f"{tick / 1000:zg}k" if abs(limits[1]) >= 1e5 else f"{tick:zg}")
        for tick in ticks
        if limits[0] <= tick <= limits[1]
    ]
