"""Figures of the features' effect sizes."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_bytes
from bids_cad.reports.figures import BLUE, GREY
from bids_cad.reports.mosaic import Mosaic
from bids_cad.reports.regions import draw_regions, match_regions
from bids_cad.thresholds import SIGNIFICANCE

PLOTTED_FEATURE_COUNT = 15
MAX_NAME_LENGTH = 36


def plot_effects(effects: pd.DataFrame, axis_label: str) -> Figure:
    """Plot Cohen's d, with its interval, for the first rows of `effects`, which is feature_effects.tsv."""
    effects = effects.head(PLOTTED_FEATURE_COUNT)
    figure = Figure((5.8, 1.1 + 0.24 * len(effects)), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(effects))
    axes.axvline(0, color=GREY, linestyle=":")
    axes.hlines(positions, effects["d_low"], effects["d_high"], BLUE)
    is_significant = effects["p_fwe"] < SIGNIFICANCE
    for rows, label, fill in (
        (is_significant, "FWE p < 0.05", BLUE),
        (~is_significant, "Not significant", "white"),
    ):
        axes.plot(effects["d"][rows], positions[rows], "o", color=BLUE, markerfacecolor=fill, label=label)
    axes.set_yticks(positions, effects["name"].str[:MAX_NAME_LENGTH], parse_math=False, fontsize=9)
    axes.set(xlabel=axis_label, ylim=(len(effects) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def write_effect_map(effects: pd.DataFrame, files: AnalysisFiles) -> str | None:
    """Write the regions' d on the brain as PNG, and return its data URI, or None if no name is a region's."""
    d = effects.set_index("name")["d"]
    significant = set(effects["name"][effects["p_fwe"] < SIGNIFICANCE])
    limit = max(math.ceil(2 * d.abs().max()) / 2, 0.5)
    mosaics = [
        draw_regions(d, labels, limit, f"{measure or 'effect'}: d".capitalize(), significant)
        for measure, labels in match_regions(d.index).items()
    ]
    if not mosaics:
        return None
    mosaic = Mosaic.stack(mosaics)
    write_bytes(mosaic.encode("png", compress_level=3), files["effects_brain.png"])
    return mosaic.to_data_uri()
