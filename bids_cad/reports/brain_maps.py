"""Figures of the group t-maps and of Grad-CAM: slice mosaics, and nilearn's glass brain."""

import warnings
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from bids_cad.data import DIRECTORY
from bids_cad.derivatives.group import MAPS, AnalysisFiles
from bids_cad.derivatives.writing import write_bytes
from bids_cad.reports.figures import render_figure
from bids_cad.reports.mosaic import BLUE, VERMILION, Mosaic, Slicer, load_template_brain, read_image
from bids_cad.reports.pages import build_data_uri

DISPLAY_T_THRESHOLD = 3
# Grad-CAM is scaled to a maximum of 1.
DISPLAY_GRAD_CAM_THRESHOLD = 0.3
SATURATION_PERCENTILE = 99
LISTED_REGION_COUNT = 6
MAP_TITLES = {"modulated": "Grey matter volume", "log_jacobian": "Local size (log-Jacobian)"}
# The group maps have every second voxel of the 1 mm template.
MAP_STRIDE = 2


def read_map_atlas() -> tuple[np.ndarray, pd.Series]:
    """Return the atlas labels on the grid of the group maps, and the region name of each label."""
    labels, _ = read_image(DIRECTORY / "atlas.nii.gz")
    names = pd.read_csv(DIRECTORY / "atlas.tsv", sep="\t", index_col="index")["name"]
    return labels[::MAP_STRIDE, ::MAP_STRIDE, ::MAP_STRIDE].astype(int), names


def _slice_over_template(voxels: np.ndarray) -> tuple[Mosaic, np.ndarray]:
    """Return a mosaic of the template brain, and the same slices of the group map `voxels`."""
    brain, mask, affine = load_template_brain()
    slicer = Slicer(mask, affine)
    return Mosaic(slicer(brain), 0, 255), slicer(voxels, stride=MAP_STRIDE)


def draw_grad_cam(path: Path) -> Mosaic:
    """Return a mosaic of the Grad-CAM map `path` over the template."""
    mosaic, slices = _slice_over_template(read_image(path)[0])
    return mosaic.add_overlay(VERMILION, 0.95 * slices**1.5)


def _draw_t_map(t_map: np.ndarray, threshold: float) -> Mosaic:
    mosaic, slices = _slice_over_template(t_map)
    excess = np.abs(slices) - threshold
    opacity = np.clip(0.45 + excess / 6, 0, 0.95) * (excess >= 0)
    return mosaic.add_overlay(BLUE, opacity * (slices < 0)).add_overlay(VERMILION, opacity * (slices > 0))


def plot_glass_brain(path: Path, threshold: float, is_signed: bool) -> Figure:
    """Plot the maximum intensity projections of the map `path`, which is in MNI space.

    Args:
        threshold: the smallest absolute value that is shown.
        is_signed: use a diverging colour scale, with negative values in blue.
    """
    # nilearn takes almost a second to import, and only the image models have maps.
    from nilearn.plotting import plot_glass_brain as draw_projections

    voxels, affine = read_image(path)
    magnitudes = np.abs(voxels)
    # The scale saturates at a percentile, so that a few extreme voxels do not make all others faint. Its
    # limit must exceed the threshold, even if no voxel does.
    visible = np.concatenate([magnitudes[magnitudes >= threshold], [threshold]])
    limit = max(float(np.percentile(visible, SATURATION_PERCENTILE)), 1.5 * threshold)
    colours = [BLUE, (255, 255, 255), VERMILION] if is_signed else [(255, 255, 255), VERMILION]
    figure = Figure((9, 2.6))
    with warnings.catch_warnings():
        # A map in which no voxel reaches `threshold` is a valid result.
        warnings.filterwarnings("ignore", "empty mask", UserWarning)
        draw_projections(
            nib.Nifti1Image(voxels, affine),
            figure=figure,
            display_mode="lyrz",
            threshold=threshold,
            cmap=LinearSegmentedColormap.from_list("map", np.divide(colours, 255)),
            vmin=-limit if is_signed else 0,
            vmax=limit,
            plot_abs=False,
            symmetric_cbar=is_signed,
        )
    return figure


def _write_map_figures(
    name: str, mosaic: Mosaic, glass_brain: Figure, files: AnalysisFiles
) -> dict[str, str]:
    """Write both figures of the map `name` as PNG, and return their data URIs."""
    write_bytes(mosaic.encode("png"), files[f"{name}.png"])
    write_bytes(png := render_figure(glass_brain), files[f"{name}_glass.png"])
    return {"mosaic_uri": mosaic.to_data_uri(), "glass_brain_uri": build_data_uri(png, "png")}


def write_grad_cam_figures(files: AnalysisFiles) -> dict[str, str]:
    """Write the figures of Grad-CAM, and return their data URIs. The result is empty without a CNN."""
    path = files["gradcam"]
    if not path.exists():
        return {}
    glass_brain = plot_glass_brain(path, DISPLAY_GRAD_CAM_THRESHOLD, is_signed=False)
    return _write_map_figures("gradcam", draw_grad_cam(path), glass_brain, files)


def write_t_map_figures(files: AnalysisFiles, threshold: float) -> list[dict[str, Any]]:
    """Write the figures of each t-map, and return its title, data URIs and regions with the largest mean t.

    They show |t| from `threshold` up. The result is empty if no image model ran.
    """
    if not all(files[f"tmap_{name}"].exists() for name in MAPS):
        return []
    atlas, region_names = read_map_atlas()
    sections = []
    for name, label in MAPS.items():
        path = files[f"tmap_{name}"]
        t_map, _ = read_image(path)
        glass_brain = plot_glass_brain(path, threshold, is_signed=True)
        uris = _write_map_figures(f"tmap_{label}", _draw_t_map(t_map, threshold), glass_brain, files)
        region_means = pd.Series(t_map[atlas > 0]).groupby(atlas[atlas > 0]).mean().rename(region_names)
        top_regions = region_means.sort_values(key=abs, ascending=False).head(LISTED_REGION_COUNT)
        sections.append({"title": MAP_TITLES[name], "regions": top_regions, **uris})
    return sections
