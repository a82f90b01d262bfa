"""Plots of how well the confounds can be predicted from the features."""

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_cad.design_matrix import SITE
from bids_cad.harmonization import algebra
from bids_cad.reports.figures import BLUE, GREY, ORANGE, PALETTE
from bids_cad.tasks import PredictionTask

INPUT_TITLES = {"features": "Features", "voxels": "Voxels", "cnn": "The CNN's last features"}


def _standardize_features(features: pd.DataFrame) -> pd.DataFrame:
    """Return the z-scores of all columns but the first, the ID. Missing and constant values become 0."""
    values = features.iloc[:, 1:].astype(float)
    return ((values - values.mean()) / values.std().where(lambda sd: sd > 0)).fillna(0)


def compute_site_variance_share(
    features: pd.DataFrame, participants: pd.DataFrame, task: PredictionTask
) -> float:
    """Return the mean fraction of a feature's variance among controls that site explains (epsilon squared).

    `features` and `participants` have matching rows of features.tsv and cohort.tsv.
    """
    is_control = task.find_controls(participants["label"].to_numpy())
    z = _standardize_features(features[is_control])
    sites = participants[SITE].to_numpy()[is_control]
    within_site_variance = ((z - z.groupby(sites).transform("mean")) ** 2).sum() / max(
        len(z) - len(set(sites)), 1
    )
    return float(np.clip(1 - within_site_variance[z.any()].mean(), 0, 1))


def plot_features(features: pd.DataFrame, participants: pd.DataFrame, title: str) -> Figure:
    """Plot `participants` on the first two principal components of `features`, marking the largest sites."""
    z = _standardize_features(features).to_numpy()
    figure = Figure((3.7, 4.3), layout="constrained")
    x, y = np.hstack([z @ algebra.compute_principal_axes(z, 2)[1].T, np.zeros((len(z), 2))]).T[:2]
    axes = figure.subplots()
    sites = participants[SITE].astype(str).fillna("Everyone")
    largest_sites = sorted(sites.value_counts().index[: len(PALETTE)])
    handles = {}
    if (is_other_site := ~sites.isin(largest_sites)).any():
        handles[axes.scatter(x[is_other_site], y[is_other_site], 6, "#c5cbd3", linewidths=0)] = "Other sites"
    for site, colour, marker in zip(largest_sites, PALETTE, cycle("o^sDvPX")):
        collection = axes.scatter(
            x[sites == site], y[sites == site], 15, colour, marker=marker, alpha=0.8, linewidths=0
        )
        handles[collection] = site[:14].replace("$", r"\$")
    axes.set(title=title, xlabel="Component 1", ylabel="Component 2")
    figure.legend(handles, handles.values(), loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure


def plot_predictability(table: pd.DataFrame, harmonization: str) -> Figure:
    """Plot the predictability of each confound, scaled from 0 at chance to 1 for a perfect prediction.

    `table` is `Results.predictability_by_input`, and `harmonization` is the method that the analysis used.
    """
    perfect_score = (table["metric"] == "bac").astype(float)
    skill = {
        name: (table[name] - table["chance"]) / (perfect_score - table["chance"])
        for name in ("mean", "floor")
    }
    # Keep the better of the two learners.
    table = (
        table.assign(**skill)
        .sort_values("mean")
        .drop_duplicates(["input", "harmonization", "confound"], keep="last")
    )
    confound_names = sorted(set(table["confound"]))
    inputs = [name for name in INPUT_TITLES if name in set(table["input"])]
    figure = Figure((2.6 + 2 * len(inputs), 1.5 + 0.35 * len(confound_names)), layout="constrained")
    panels = figure.subplots(1, len(inputs), sharey=True, squeeze=False)[0]
    for axes, input_name in zip(panels, inputs, strict=True):
        rows = table[table["input"] == input_name]
        series = [(harmonization, "floor", "Floor", "k", "|"), (harmonization, "mean", "As used", BLUE, "o")]
        if harmonization != "none":
            series.append(("none", "mean", "Not harmonized", ORANGE, "s"))
        for method, column, label, colour, marker in reversed(series):
            method_rows = rows[rows["harmonization"] == method]
            positions = list(map(confound_names.index, method_rows["confound"]))
            axes.plot(method_rows[column].clip(-0.3), positions, marker, color=colour, label=label)
        axes.axvline(0, color=GREY, linestyle=":")
        axes.set(xlim=(-0.35, 1.05), ylim=(len(confound_names) - 0.5, -0.5))
        axes.set_xticks([0, 0.5, 1], ["Chance", "0.5", "Perfect"], fontsize=9)
        axes.set_title(INPUT_TITLES[input_name], fontsize=10)
    panels[0].set_yticks(range(len(confound_names)), [name[:20] for name in confound_names], parse_math=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure
