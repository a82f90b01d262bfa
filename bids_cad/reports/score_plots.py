"""Plots of the models' scores: AUCs, ROC and calibration curves, and scores against confounds."""

import math
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from bids_cad.design_matrix import compute_balanced_weights
from bids_cad.reports.figures import BLUE, GREY, ORANGE, PALETTE
from bids_cad.thresholds import Metric

PARTICIPANTS_PER_BIN = 15
MAX_BIN_COUNT = 10


def plot_scores(scores: pd.DataFrame, metric: Metric) -> Figure:
    """Plot the ordinary and the deconfounded `metric` of each row of `scores`, with confidence intervals."""
    figure = Figure((5.8, 0.9 + 0.45 * len(scores)), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(scores))
    for column, label, offset, colour, marker in (
        (metric.key, "Ordinary", -0.15, ORANGE, "s"),
        (metric.deconfounded_key, "Deconfounded", 0.15, BLUE, "o"),
    ):
        value, low, high = (scores[column + suffix].astype(float) for suffix in ("", "_low", "_high"))
        axes.hlines(positions + offset, low, high, colour)
        axes.plot(value, positions + offset, marker, color=colour, label=label, clip_on=False)
    axes.axvline(metric.chance, color=GREY, linestyle=":")
    lowest = np.nanmin(scores[[f"{metric.key}_low", f"{metric.deconfounded_key}_low"]].to_numpy(float))
    axes.set(
        xlim=(min(lowest, metric.chance - 0.1) - 0.02, 1),
        xlabel=f"{metric.name}, with its 95% interval ({metric.chance:g} is chance)",
    )
    axes.set_yticks(positions, scores.index.str[:30], parse_math=False)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _create_unit_square_axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure((3.7, 3.7), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return figure, axes


def plot_roc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> Figure:
    """Plot the ordinary ROC curve, and the deconfounded one if the overlap `weights` are given."""
    figure, axes = _create_unit_square_axes("1 \N{MINUS SIGN} specificity", "Sensitivity")
    axes.plot(*roc_curve(labels, scores)[:2], "--", color=ORANGE, label="Ordinary")
    if weights is not None:
        axes.plot(*roc_curve(labels, scores, sample_weight=weights)[:2], color=BLUE, label="Deconfounded")
    axes.legend(loc="lower right", frameon=False)
    return figure


def plot_calibration(labels: np.ndarray, probabilities: np.ndarray) -> Figure:
    """Plot the calibration curve. The classes get equal weight, since `probabilities` assume equal priors."""
    figure, axes = _create_unit_square_axes("Predicted probability", "Share of cases")
    weights = compute_balanced_weights(labels)
    bin_count = int(np.clip(len(labels) // PARTICIPANTS_PER_BIN, 2, MAX_BIN_COUNT))
    bins = (pd.Series(probabilities).rank() - 1) * bin_count // len(labels)
    weighted = pd.DataFrame({"x": probabilities * weights, "y": labels * weights, "weight": weights})
    sums = weighted.groupby(bins).sum()
    axes.plot(sums["x"] / sums["weight"], sums["y"] / sums["weight"], "-o", color=BLUE, clip_on=False)
    return figure


def plot_decision_curve(curve: pd.DataFrame, prevalence: float) -> Figure:
    """Plot the net benefits in `curve`, which is decision_curve.tsv for `prevalence`."""
    figure = Figure((5.2, 3.2), layout="constrained")
    axes = figure.subplots()
    curve = curve.set_index("threshold")
    axes.axhline(0, color=GREY, linestyle=":", label="Treat none")
    axes.plot(curve.pop("all"), "--", color=GREY, label="Treat all")
    for (model, benefits), colour, style in zip(
        curve.items(), PALETTE, ("-", "-.", (0, (5, 1))), strict=False
    ):
        axes.plot(benefits, color=colour, linestyle=style, label=model)
    axes.set(xlabel="Threshold probability", ylabel="Net benefit", xlim=(0, curve.index[-1]))
    axes.set_ylim(-0.15 * prevalence, 1.05 * prevalence)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_confounds(
    participants: pd.DataFrame,
    scores: np.ndarray,
    confound_names: list[str],
    group_names: list[str],
    groups: pd.Series,
    axis_label: str,
) -> Figure:
    """Plot each participant's score against each confound. `participants` has the rows of cohort.tsv.

    If the model depends on a confound, the scores have a slope within each of `groups`, which index
    `group_names`.
    """
    column_count = min(len(confound_names), 4)
    row_count = math.ceil(len(confound_names) / column_count)
    figure = Figure((0.9 + 2.2 * column_count, 0.4 + 2.4 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    indices = groups.to_numpy(int)
    jitter = np.random.default_rng(0).uniform(-0.13, 0.13, len(participants))
    for axes, name in zip(panels.flat, confound_names, strict=False):
        if pd.api.types.is_numeric_dtype(participants[name]):
            x = participants[name].to_numpy(float)
        else:
            codes, levels = pd.factorize(participants[name], sort=True)
            x = codes + jitter + np.linspace(-0.17, 0.17, len(group_names))[indices]
            axes.set_xticks(
                range(len(levels)),
                [level[:14] for level in levels],
                rotation=90 if sum(map(len, levels)) > 20 else 0,
                parse_math=False,
                fontsize=min(10, 130 / len(levels)),
            )
        handles = [
            axes.scatter(
                x[indices == index],
                scores[indices == index],
                14,
                colour,
                marker=marker,
                alpha=0.75,
                linewidths=0,
            )
            for index, colour, marker in zip(range(len(group_names)), cycle(PALETTE), cycle("o^sDvPX*"))
        ]
        axes.set_xlabel(name[:30], parse_math=False)
    for axes in panels.flat[len(confound_names) :]:
        axes.set_visible(False)
    for axes in panels[:, 0]:
        axes.set_ylabel(axis_label, parse_math=False)
        if scores.min() >= 0 and scores.max() <= 1:
            axes.set_ylim(-0.04, 1.04)
    labels = [name[:20].replace("$", r"\$") for name in group_names]
    figure.legend(handles, labels, loc="outside upper right", ncols=5, frameon=False)
    return figure
