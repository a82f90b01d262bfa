"""The quality control metrics of a scan and of its processing."""

import numpy as np
import pandas as pd
from scipy.linalg import polar

from bids_cad.anatomy import template
from bids_cad.anatomy.acquisition import measure_acquisition
from bids_cad.anatomy.appearance import find_white_matter_points, measure_appearance
from bids_cad.anatomy.spatial import Normalized, get_brain_box
from bids_cad.anatomy.tissues import Segmentation
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.volume import Volume


def measure_quality(
    head: Volume,
    segmentation: Segmentation,
    normalized: Normalized,
    to_template: Transform,
    volumes: pd.Series,
) -> dict[str, float]:
    """Return the QC metrics by their keys in qc.json.

    `head` is the conformed scan, and `volumes` is the result of `measure_volumes`.
    """
    device = normalized.intensity.device
    brain_mask = template.load_mask(device).crop(get_brain_box()).data > 0
    return {
        "coverage": _compute_coverage(head, to_template),
        "cut_area_mm2": _compute_cut_area_mm2(head, segmentation),
        "turn_degrees": _compute_rotation_degrees(to_template.matrix),
        **measure_appearance(segmentation.head, to_template),
        "folded_voxels": int((normalized.jacobian.data[brain_mask] <= 0).sum()),
        "contrast_to_noise": segmentation.contrast_to_noise,
        "brain_ml": volumes["Total-Brain"] / 1000,
        "grey_matter_share": volumes["Total-Gray-Matter"] / volumes["Total-Brain"],
        "brain_to_etiv": volumes["Total-Brain"] / volumes["eTIV"],
        **measure_acquisition(head, find_white_matter_points(to_template), to_template.matrix),
    }


def _compute_coverage(head: Volume, to_template: Transform) -> float:
    """Return the fraction of atlas voxels that the affine part of `to_template` maps inside `head`.

    The displacement field is ignored, since it compresses the template into a truncated brain.
    """
    atlas = template.load_atlas(head.device).resample(template.get_map_grid(), "nearest")
    points = atlas.grid.build_points(head.device, head.grid.to_normalized @ to_template.matrix)
    points = points[:, atlas.data > 0]
    half_voxel = 1 / (points.new_tensor(head.grid.shape[::-1])[:, None] - 1)
    return float((points.abs() <= 1 + half_voxel).all(0).float().mean())


def _compute_rotation_degrees(matrix: np.ndarray) -> float:
    """Return the angle of the rotation in the polar decomposition of the affine `matrix`."""
    cosine = (np.trace(polar(matrix[:3, :3])[0]) - 1) / 2
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


def _compute_cut_area_mm2(head: Volume, segmentation: Segmentation) -> float:
    """Return the largest area of brain tissue on one face of `head`, without any padding of zeros.

    The brainstem gives a few hundred mm2.
    """
    tissue = segmentation.brain_fractions.data[1:]
    areas_mm2 = [
        float(tissue.select(axis + 1, face_index - brain_span.start).sum()) * head.grid.voxel_mm3 / spacing_mm
        for axis, (span, brain_span, spacing_mm) in enumerate(
            zip(head.find_bounding_box(), segmentation.box, head.grid.spacing_mm, strict=True)
        )
        for face_index in (span.start, span.stop - 1)
        if brain_span.start <= face_index < brain_span.stop
    ]
    return float(max(areas_mm2, default=0))
