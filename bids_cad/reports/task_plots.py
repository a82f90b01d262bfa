"""The confusion matrix of several classes, and a regression's outputs against its target."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_cad.reports.figures import BLUE, GREY

MAX_NAME_LENGTH = 14


def plot_confusion(confusion: pd.DataFrame, class_names: list[str]) -> Figure:
    """Plot `confusion`, which is confusion.tsv: each cell's count, shaded by its share of the true class."""
    count = len(class_names)
    counts, shares = (confusion[column].to_numpy().reshape(count, count) for column in ("count", "share"))
    figure = Figure((2.4 + 0.45 * count,) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{value:,}", ha="center", va="center", color=colour)
    names = [name[:MAX_NAME_LENGTH] for name in class_names]
    axes.set_xticks(range(count), names, rotation=90 if sum(map(len, names)) > 20 else 0, parse_math=False)
    axes.set_yticks(range(count), names, parse_math=False)
    axes.set(xlabel="Predicted class", ylabel="True class")
    return figure


def plot_against_target(
    labels: pd.Series, values: pd.Series, target: str, axis_label: str, slope: float
) -> Figure:
    """Plot `values` against the `labels` of `target`, with a line of `slope` through the origin."""
    figure = Figure((3.7, 3.7), layout="constrained")
    axes = figure.subplots()
    limits = np.array([labels.min(), labels.max()])
    axes.plot(limits, slope * limits, ":", color=GREY)
    axes.scatter(labels, values, 14, BLUE, alpha=0.6, linewidths=0)
    axes.set_xlabel(target[:30], parse_math=False)
    axes.set_ylabel(axis_label)
    return figure
