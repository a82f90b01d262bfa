"""Measure which voxels a t-mask selects when the sites differ in prevalence, with and without adjustment.

Usage: python benchmarks/masks.py SIMULATED_DIR OUTPUT_DIR/group/NAME

The simulation has three sites of equal prevalence. Leaving out all but two of the first site's patients, and
of the last site's controls, confounds the diagnosis with site, and so with age. The sites differ in two ways:
by the simulator's contrast, whose region is defined by a t-test between the sites, and by a gain that this
script applies to the superior frontal grey matter, whose region is therefore known.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from finished_analysis import FinishedAnalysis
from scipy.ndimage import distance_transform_edt

from bids_cad.anatomy import template
from bids_cad.anatomy.region_masks import build_region_mask
from bids_cad.data import SPACE
from bids_cad.imaging.nifti import to_image, to_volume
from bids_cad.tmask import t_map

SITE_GAINS = {"site1": 0.15, "site2": 0, "site3": -0.15}
THRESHOLD = 3
KEPT_COUNT = 2
DRAW_COUNT = 10
# The simulated disease also displaces the tissue within this distance.
MARGIN_MM = 12


def main(simulated_directory: Path, analysis_directory: Path) -> None:
    cohort = FinishedAnalysis.read(analysis_directory)
    grid = template.get_map_grid()
    truth = to_volume(simulated_directory / f"derivatives/truth/space-{SPACE}_desc-disease_dseg.nii.gz")
    planted = truth.resample(grid, "nearest").numpy()
    mask = template.load_mask().resample(grid, "nearest")
    is_far_from_disease = (distance_transform_edt(planted == 0, grid.spacing_mm) > MARGIN_MM) & (
        mask.numpy() > 0
    )
    labels = cohort.labels
    site = cohort.confounds["site"].to_numpy()
    frontal = build_region_mask(template.load_atlas().resample(grid, "nearest").data, "Superior-Frontal")
    maps = (to_volume(files["modulated"]) for files in cohort.scans)
    images = [
        to_image(grey.with_data(grey.data * (1 + SITE_GAINS[name] * frontal)))
        for grey, name in zip(maps, site, strict=True)
    ]

    def compute_t_mask(rows: np.ndarray, target: np.ndarray, names: list[str]) -> np.ndarray:
        t = t_map(
            [images[row] for row in rows], target[rows], cohort.confounds[names].iloc[rows], to_image(mask)
        )
        return np.abs(t.get_fdata()) >= THRESHOLD

    outer_site_rows = np.flatnonzero(site != "site2")
    is_far_from_effects = is_far_from_disease & (
        distance_transform_edt(~frontal.numpy(), grid.spacing_mm) > MARGIN_MM
    )
    contrast = is_far_from_effects & compute_t_mask(outer_site_rows, site == "site3", ["age", "sex", "eTIV"])
    regions = {"planted": planted == 1, "site's gain": frontal.numpy(), "site's contrast": contrast}
    regions["elsewhere"] = is_far_from_effects & ~contrast
    print({name: int(region.sum()) for name, region in regions.items()}, "voxels")
    rng = np.random.default_rng(0)
    selected_fractions = []
    for _ in range(DRAW_COUNT):
        dropped_rows = [
            rng.permutation(np.flatnonzero(rows))[KEPT_COUNT:]
            for rows in ((site == "site1") & labels, (site == "site3") & ~labels)
        ]
        rows = np.setdiff1d(np.arange(len(labels)), np.hstack(dropped_rows))
        for name, confounds in (("plain", []), ("adjusted", list(cohort.confounds))):
            t_mask = compute_t_mask(rows, labels, confounds)
            selected_fractions.append(
                {"mask": name, "participants": len(rows)}
                | {key: t_mask[region].mean() for key, region in regions.items()}
            )
    print(pd.DataFrame(selected_fractions).groupby("mask").mean().round(4).to_string())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
