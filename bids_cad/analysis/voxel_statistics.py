"""The permutation test of every voxel, and its clusters."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from bids_cad.analysis import voxel_maps
from bids_cad.anatomy import template
from bids_cad.derivatives.group import MAPS, AnalysisFiles
from bids_cad.derivatives.images import write_image
from bids_cad.derivatives.writing import write_json, write_tsv
from bids_cad.disk_array import split_columns
from bids_cad.evaluation.dataset import Dataset
from bids_cad.imaging.volume import Volume
from bids_cad.thresholds import SIGNIFICANCE
from bids_cad.univariate.linear_model import LinearModel
from bids_cad.univariate.permutation import draw_contrasts, run_permutation_test

PERMUTATION_COUNT = 2000
LISTED_REGION_COUNT = 3
# Smoothing spreads an effect past its region, so an unlabelled voxel this near to one is named after it.
REGION_MARGIN_MM = 3
CLUSTER_COLUMNS = [
    "map",
    "direction",
    "volume_mm3",
    "peak_t",
    "p_fwe",
    "x",
    "y",
    "z",
    "peak_region",
    "regions",
]


@dataclass(frozen=True)
class VoxelStatistics:
    """Each voxel's `t` and corrected `p_values`. A p under 0.05 has a |t| above `t_threshold`."""

    t: np.ndarray
    p_values: np.ndarray
    t_threshold: float
    degrees_of_freedom: int


def compute_voxel_statistics(dataset: Dataset, seed: int) -> VoxelStatistics:
    """Test the target in each voxel of `dataset`, with the family-wise error controlled over all maps."""
    model = LinearModel.build(dataset.regressors, dataset.confounds)
    contrasts = draw_contrasts(
        model, dataset.regressors, dataset.confounds, dataset.groups, PERMUTATION_COUNT, seed
    )
    chunks = (dataset.read_values(columns) for columns in split_columns(dataset.source.shape[1]))
    result = run_permutation_test(contrasts, map(model.compute_unit_residuals, chunks))
    threshold = float(model.convert_to_t(np.array(result.threshold))) if model.contrast.any() else np.nan
    return VoxelStatistics(
        model.convert_to_t(result.statistics), result.p_values, threshold, model.degrees_of_freedom
    )


def list_clusters(
    t_map: np.ndarray, p_map: np.ndarray, affine: np.ndarray, atlas: np.ndarray, region_names: list[str]
) -> pd.DataFrame:
    """Return the connected sets of significant voxels of one sign, largest first.

    `atlas` is on the grid of the maps, whose `affine` is to MNI space, and indexes `region_names`.
    """
    rows = []
    voxel_mm3 = nib.affines.voxel_sizes(affine).prod()
    for direction, has_sign in (("less", t_map < 0), ("more", t_map > 0)):
        labels, _ = ndimage.label(has_sign & (p_map < SIGNIFICANCE), np.ones((3, 3, 3)))
        for voxels in ndimage.value_indices(labels, ignore_value=0).values():
            peak = tuple(np.array(voxels)[:, np.abs(t_map[voxels]).argmax()])
            shares = pd.Series(atlas[voxels]).value_counts(normalize=True).head(LISTED_REGION_COUNT)
            regions = "; ".join(f"{region_names[index]} {share:.0%}" for index, share in shares.items())
            position = nib.affines.apply_affine(affine, peak).round(1)
            size = len(voxels[0]) * voxel_mm3
            rows.append(
                (direction, size, t_map[peak], p_map[peak], *position, region_names[atlas[peak]], regions)
            )
    return pd.DataFrame(rows, columns=CLUSTER_COLUMNS[1:]).sort_values(
        "volume_mm3", ascending=False, kind="stable"
    )


def write_voxel_statistics(statistics: VoxelStatistics, files: AnalysisFiles) -> None:
    """Write each map's -log10 of the corrected p, the table of clusters and its sidecar to `files`."""
    brain_mask = voxel_maps.build_voxel_mask()
    affine = template.get_map_grid().affine
    t_maps = np.zeros(brain_mask.shape)
    p_maps = np.ones(brain_mask.shape)
    t_maps[brain_mask] = statistics.t
    p_maps[brain_mask] = statistics.p_values
    atlas, region_names = voxel_maps.load_map_atlas()
    distances, nearest = ndimage.distance_transform_edt(
        atlas == 0, nib.affines.voxel_sizes(affine), return_indices=True
    )
    atlas = np.where(distances <= REGION_MARGIN_MM, atlas[tuple(nearest)], 0)
    tables = []
    for (name, label), t_map, p_map in zip(MAPS.items(), t_maps, p_maps, strict=True):
        write_image(Volume(torch.from_numpy(np.log10(1 / p_map)).float(), affine), files[f"logp_{name}"])
        tables.append(list_clusters(t_map, p_map, affine, atlas, region_names).assign(map=label))
    write_tsv(pd.concat(tables)[CLUSTER_COLUMNS], files["clusters"])
    sidecar = {
        "Description": "Clusters of voxels with a two-sided p under 0.05, corrected over both maps.",
        "Permutations": PERMUTATION_COUNT,
        "TThreshold": statistics.t_threshold,
        "DegreesOfFreedom": statistics.degrees_of_freedom,
    }
    write_json(sidecar, files["clusters_sidecar"])
