"""Regional volumes: the scan's tissue fractions, integrated over the zone of each atlas region."""

import pandas as pd
import torch
from torch import Tensor

from bids_cad.anatomy import nuclei, template
from bids_cad.anatomy.spatial import Normalized, load_cropped_zones, map_to_template
from bids_cad.anatomy.tissues import Segmentation
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Volume

KINDS_WITH_WHITE_MATTER = ("deep", "white")
# Integrating this many slices at a time keeps the intermediate arrays small.
SLAB_SIZE = 8


def _compute_zone_fractions(zones: Tensor, fractions: Tensor) -> Tensor:
    """Return the fraction of each voxel that is assigned to its tissue, fluid and overflow `zones`."""
    csf, grey, white = fractions
    # At a ventricle's boundary, a voxel of grey matter intensity is about half CSF and half white matter.
    return torch.stack(
        [
            grey + white * template.is_kind(zones[0], *KINDS_WITH_WHITE_MATTER),
            csf + grey * (zones[0] == 0) / 2,
            csf * (csf > 0.5),
        ]
    )


def build_native_atlas(fractions: Volume, to_native: Transform) -> Volume:
    """Return the atlas labels on the native grid of the tissue `fractions`, resampled by `to_native`."""
    labels = nuclei.label_nuclei(fractions, to_native)
    voxels = ((fractions.data.sum(0) > 0) & (labels.data == 0)).nonzero().T
    points = map_to_template(apply_affine(fractions.affine, voxels.float()), to_native)
    zones = load_cropped_zones(fractions.device).sample(points, "nearest").flatten(1)
    is_assigned = _compute_zone_fractions(zones, fractions.data[:, *voxels]) > 0.5
    is_assigned[0] &= ~nuclei.is_nucleus(zones[0])
    labels.data[*voxels] = (zones * is_assigned).amax(0)
    return labels


def _integrate_zones(normalized: Normalized) -> pd.Series:
    """Return the volume in mm3 that is assigned to the zones of each atlas region, by name."""
    names = template.load_regions()["name"]
    images = (load_cropped_zones(normalized.jacobian.device), normalized.fractions, normalized.jacobian)
    volumes_by_label = torch.zeros(len(names) + 1, dtype=torch.float64)
    for zones, fractions, jacobian in zip(
        *(image.data.split(SLAB_SIZE, -3) for image in images), strict=True
    ):
        zone_volumes = _compute_zone_fractions(zones, fractions).mul_(jacobian)
        labels = zones.int().flatten().cpu()
        volumes_by_label += labels.bincount(zone_volumes.flatten().cpu().double(), len(volumes_by_label))
    return pd.Series(volumes_by_label[1:].numpy(), names)


def measure_volumes(
    segmentation: Segmentation, normalized: Normalized, to_native: Transform, etiv_mm3: float
) -> pd.Series:
    """Return the volumes in mm3 by name: the global measures, starting with eTIV, then the atlas regions."""
    zones = load_cropped_zones(normalized.jacobian.device)
    jacobian = normalized.jacobian.data
    region_table = template.load_regions()
    region_volumes = _integrate_zones(normalized)
    region_volumes.update(nuclei.measure_nuclei(segmentation.brain_fractions, to_native))

    def sum_regions(*kinds: str, side: str = "") -> float:
        is_selected = region_table["kind"].isin(kinds).to_numpy() & region_volumes.index.str.startswith(side)
        return region_volumes[is_selected].sum()

    csf, grey, white = (float((fraction * jacobian).sum()) for fraction in normalized.fractions.data)
    is_in_other_region = template.is_kind(zones.data[0], *KINDS_WITH_WHITE_MATTER, "cerebellar-cortex")
    cerebral_white_by_slice = (normalized.fractions.data[2] * jacobian).mul_(~is_in_other_region).sum((1, 2))
    x_mm = zones.affine[0, 3] + zones.affine[0, 0] * torch.arange(
        len(cerebral_white_by_slice), device=zones.device
    )
    measures = {
        "eTIV": etiv_mm3,
        "Total-Brain": grey + white,
        "Total-Gray-Matter": grey,
        "Total-White-Matter": white,
        "Total-CSF": csf,
        "Total-Cerebral-Cortex": sum_regions("cortex"),
        "Total-Subcortical-Gray-Matter": sum_regions("deep"),
        "Total-Ventricles": sum_regions("ventricle"),
        "WM-Hypointensities": float(segmentation.brain_lesions.data.sum()) * segmentation.head.grid.voxel_mm3,
    }
    for side, sign in (("Left", -1), ("Right", 1)):
        measures[f"{side}-Cerebral-Cortex"] = sum_regions("cortex", side=side)
        measures[f"{side}-Cerebral-White-Matter"] = float(
            (cerebral_white_by_slice * (1 + sign * x_mm.sign()) / 2).sum()
        )
        measures[f"{side}-Cerebellum"] = (
            sum_regions("cerebellar-cortex", side=side) + region_volumes[f"{side}-Cerebellum-White-Matter"]
        )
    return pd.concat([pd.Series(measures), region_volumes]).rename("volume_mm3").rename_axis("name")
