"""The figures of the two studies, as PNG: Touvron et al. 2019, and Messina et al. 2021."""

import math
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from scipy import ndimage

from bids_cad.reports.figures import BLUE, GREY, ORANGE, render_figure
from bids_cad.reports.mosaic import load_template_brain, read_image

PANEL_TITLES = (
    "a: linear age",
    "b: curved, same ages",
    "c: curved, different ages",
    "d: as c, swapped at test",
)
MAX_COLUMN_COUNT = 7
SUBSET_STYLES = {"train": (GREY, ":^"), "validation": (ORANGE, "--s"), "test": (BLUE, "-o")}


def render_simulation_figure(densities: pd.DataFrame) -> bytes:
    """Render Figure 1 of Touvron et al. 2019 from figure1_densities.tsv, with a row for each adjustment."""
    figure = Figure((10.5, 4.6), layout="constrained")
    panels = figure.subplots(
        densities["harmonization"].nunique(), len(PANEL_TITLES), sharex=True, sharey=True
    )
    for axes, ((method, _), rows) in zip(
        panels.flat, densities.groupby(["harmonization", "panel"]), strict=True
    ):
        for (database, curve), colour, line_style in zip(
            rows.groupby("database"), (BLUE, ORANGE), ("-", "--"), strict=True
        ):
            axes.plot(curve["x"], curve["density"], line_style, color=colour, label=database)
        axes.set(ylabel=f"{method}: density", xlabel="Adjusted feature", yscale="symlog", ylim=(0, 60))
        axes.label_outer()
    for axes, title in zip(panels[0], PANEL_TITLES, strict=True):
        axes.set_title(title, fontsize=10)
    panels[0, 0].legend(frameon=False)
    return render_figure(figure)


def _extract_peak_slices(t_map_path: Path, is_one_sided: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the template brain and the masked statistic, in the axial slice with most of its top 0.2%."""
    t_map, affine = read_image(t_map_path)
    statistic = -t_map if is_one_sided else np.abs(t_map)
    brain, mask, brain_affine = load_template_brain()
    template_to_map = np.linalg.inv(affine) @ brain_affine
    peak_index = (statistic >= np.quantile(statistic, 0.998)).sum((0, 1)).argmax()
    x, y, _ = ndimage.find_objects(mask.astype(int))[0]
    z = round((peak_index - template_to_map[2, 3]) / template_to_map[2, 2])
    points = nib.affines.apply_affine(template_to_map, np.mgrid[x, y, z : z + 1][..., 0].T)
    return brain[x, y, z].T, ndimage.map_coordinates(statistic, np.moveaxis(points, 2, 0), order=0)


def render_masks_figure(t_map_path: Path, selection_rates: pd.DataFrame) -> bytes:
    """Render Figure 3 of Messina et al. 2021: the first permutation's mask at each threshold."""
    # A stored study without this column masked by |t|.
    is_one_sided = "direction" in selection_rates
    brain_slice, t_slice = _extract_peak_slices(t_map_path, is_one_sided)
    rates = selection_rates[selection_rates["permutation"] == 0]
    column_count = min(len(rates), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(rates) / MAX_COLUMN_COUNT)
    figure = Figure((1.45 * column_count, 2.15 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    for axes, row in zip(panels.flat, rates.itertuples(), strict=False):
        axes.imshow(brain_slice, cmap="gray", origin="lower")
        overlay = np.ma.array(t_slice, mask=(t_slice < (row.threshold or -np.inf)) | (t_slice == 0))
        axes.imshow(overlay, ListedColormap([ORANGE]), alpha=0.75, origin="lower")
        axes.set_title(f"Threshold {row.threshold:g}\n{100 * row.selection_rate:.3g}%", size=9)
    panels[0, 0].text(3, 3, "L", color="white")
    return render_figure(figure)


def render_curves_figure(trainings: pd.DataFrame) -> bytes:
    """Render Figure 4 of Messina et al. 2021: means and standard errors over the permutations."""
    curves = trainings[trainings["configuration"].str.startswith("fs_")].groupby("configuration", sort=False)
    figure = Figure((8.5, 0.5 + 2.1 * len(curves)), layout="constrained")
    panels = figure.subplots(len(curves), 2, sharey=True)
    for panel_row, (name, rows) in zip(panels, curves, strict=True):
        for axes, metric in zip(panel_row, ("accuracy", "auc"), strict=True):
            for subset, (colour, style) in SUBSET_STYLES.items():
                values = rows.groupby("setting")[f"{subset}_{metric}"].agg(["mean", "sem"]).fillna(0)
                axes.errorbar(values.index, *values.T.to_numpy(), fmt=style, c=colour, ms=3.5, label=subset)
            axes.axhline(0.5, color=GREY, linewidth=0.5)
            label = "Chance that a voxel is turned off" if "random" in name else "t threshold"
            axes.set(xlabel=label, ylabel="AUC" if metric == "auc" else "Accuracy")
        panel_row[0].set_title(name, loc="left", size=10)
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False
    )
    return render_figure(figure)
