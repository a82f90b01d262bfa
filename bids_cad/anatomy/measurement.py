"""Compute all outputs of one scan from its brain mask and its transform to the template."""

import math
from dataclasses import dataclass

import pandas as pd

from bids_cad.anatomy.head_size import estimate_tiv_mm3
from bids_cad.anatomy.limits import find_qc_failures
from bids_cad.anatomy.quality import measure_quality
from bids_cad.anatomy.spatial import Normalized, normalize_segmentation
from bids_cad.anatomy.thickness import measure_thickness
from bids_cad.anatomy.tissues import Segmentation, segment_tissues
from bids_cad.anatomy.transform import Transform
from bids_cad.anatomy.volumes import build_native_atlas, measure_volumes
from bids_cad.imaging.volume import Volume


@dataclass(frozen=True)
class Measurement:
    """The outputs of one scan. `mask` and `atlas` are on its native grid, and `volumes` are in mm3."""

    mask: Volume
    segmentation: Segmentation
    to_template: Transform
    to_native: Transform
    atlas: Volume
    normalized: Normalized
    volumes: pd.Series
    thickness: pd.Series
    """The cortical thickness of each region, in mm."""
    quality: dict[str, float]
    reasons: list[str]
    """Why the scan fails quality control; empty if it passes."""

    @property
    def is_stripped(self) -> bool:
        """Whether the input was skull-stripped, in which case it has no eTIV."""
        return math.isnan(self.volumes["eTIV"])


def measure_scan(
    head: Volume,
    mask: Volume,
    to_template: Transform,
    tissues: Volume | None = None,
    engine: str = "torch",
    is_mask_reused: bool = False,
) -> Measurement:
    """Segment and normalize a scan, and compute its regional volumes, thickness and QC metrics.

    Args:
        head: the conformed scan.
        mask: its brain mask.
        to_template: the transform that resamples it onto the template.
        tissues: another pipeline's tissue fractions, which replace the estimated ones.
        engine: the registration engine that fitted `to_template`, which selects the QC limits.
        is_mask_reused: whether `mask` is another pipeline's.
    """
    segmentation = segment_tissues(head, mask, to_template, tissues)
    normalized = normalize_segmentation(segmentation, to_template)
    to_native = to_template.compute_inverse()
    volumes = measure_volumes(
        segmentation, normalized, to_native, estimate_tiv_mm3(head, mask, is_mask_reused)
    )
    quality = measure_quality(head, segmentation, normalized, to_template, volumes)
    atlas = build_native_atlas(segmentation.brain_fractions, to_native)
    atlas = atlas.with_data(atlas.data.byte()).uncrop(segmentation.box, head.grid)
    thickness = measure_thickness(segmentation, to_native)
    reasons = find_qc_failures(quality, engine)
    return Measurement(
        mask, segmentation, to_template, to_native, atlas, normalized, volumes, thickness, quality, reasons
    )
