"""Deformations that change the volumes of brain structures by specified factors, within a fixed skull."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import root
from torch import Tensor

from bids_cad.anatomy import template
from bids_cad.anatomy.diffeomorphic import remove_folds
from bids_cad.anatomy.region_masks import build_region_mask
from bids_cad.anatomy.transform import compute_jacobian
from bids_cad.imaging.volume import Volume

FIELD_MM = 2
MEDIAL_TEMPORAL = "Hippocampus|Amygdala|Entorhinal|Parahippocampal"
_TEMPORAL_LOBE = f"(?:{MEDIAL_TEMPORAL}|Fusiform|(?:Superior|Middle|Inferior)-Temporal)"
# The regions that shrink in each subtype of the disease that spares all or half of the medial temporal lobe.
FOCAL_REGIONS = {
    "cortical": "Parietal|Precuneus|Supramarginal",
    "left": f"Left-{_TEMPORAL_LOBE}",
    "right": f"Right-{_TEMPORAL_LOBE}",
}
# The Gaussian sigma of the neighbourhood whose tissue compensates for a change in volume.
COMPENSATION_SIGMA_MM = 10


@dataclass(frozen=True)
class Atrophy:
    """A deformation model of one head, on a grid of `FIELD_MM`."""

    structures: dict[str, Volume]
    """The partial volume map of each structure whose true volume is reported."""
    resized: dict[str, Volume]
    """The same for the medial temporal lobe, the other cortex, the ventricles and any focus, in that order.

    The first two exclude the focus.
    """
    basis_fields: Tensor
    """(resized, 3, X, Y, Z): the displacement in mm that about doubles each one's volume."""

    @classmethod
    def from_segmentation(cls, atlas: Volume, fractions: Volume, focus: str | None = None) -> Atrophy:
        """Build the model from a head's `atlas` labels and its CSF, GM and WM `fractions`.

        `focus` is a key of `FOCAL_REGIONS`, whose regions can then be resized apart from the others.
        """

        def downsample(values: Tensor) -> Volume:
            return atlas.with_data(values).coarsen(FIELD_MM)

        medial_temporal = build_region_mask(atlas.data, MEDIAL_TEMPORAL)
        cortex = template.is_kind(atlas.data, "cortex") & ~medial_temporal
        structures = {
            "intracranial": downsample(fractions.data.sum(0)),
            "hippocampus": downsample(build_region_mask(atlas.data, "Hippocampus")),
            "medial_temporal": downsample(medial_temporal),
            "cortex": downsample(cortex),
            "ventricles": downsample(template.is_kind(atlas.data, "ventricle")),
        }
        intracranial = structures["intracranial"]
        csf = downsample(fractions.data[0]).data
        white = downsample(fractions.data[2]).data
        sulcal_csf = (csf - structures["ventricles"].data).clamp(min=0)
        compensating_tissues = {"medial_temporal": csf, "cortex": sulcal_csf, "ventricles": white}
        resized = {name: structures[name] for name in compensating_tissues}
        if focus:
            is_focal = build_region_mask(atlas.data, FOCAL_REGIONS[focus])
            compensating_tissues["focus"] = csf
            resized |= {
                "medial_temporal": downsample(medial_temporal & ~is_focal),
                "cortex": downsample(cortex & ~is_focal),
                "focus": downsample(is_focal),
            }
        taper = (2 * intracranial.smooth(FIELD_MM).data - 1).clamp(0, 1)
        basis_fields = [
            _compute_basis_field(resized[name], compensating_tissue + 0.02 * intracranial.data) * taper
            for name, compensating_tissue in compensating_tissues.items()
        ]
        return cls(structures, resized, torch.stack(basis_fields))

    def solve_field(self, log_changes: np.ndarray) -> Volume:
        """Return the displacement field that scales the structures in `resized` by exp(`log_changes`)."""
        grid = self.structures["intracranial"]

        def combine_fields(coefficients: np.ndarray) -> Volume:
            return grid.with_data(
                torch.tensordot(torch.as_tensor(coefficients, dtype=torch.float32), self.basis_fields, 1)
            )

        def compute_resized_mm3(coefficients: np.ndarray) -> np.ndarray:
            return np.array(list(integrate_deformed(self.resized, combine_fields(coefficients)).values()))

        baseline_mm3 = compute_resized_mm3(np.zeros(len(self.resized)))
        solution = root(
            lambda coefficients: compute_resized_mm3(coefficients) / baseline_mm3 - np.exp(log_changes),
            log_changes,
            method="broyden1",
            options={"fatol": 1e-4, "jac_options": {"alpha": -1.2}},
        )
        return remove_folds(combine_fields(solution.x))

    def compute_volumes_mm3(self, field: Volume) -> dict[str, float]:
        """Return the volume of each structure after displacement by `field`."""
        return integrate_deformed(self.structures, field)


def integrate_deformed(maps: dict[str, Volume], field: Volume) -> dict[str, float]:
    """Return the volume in mm3 of each of the partial volume `maps` after displacement by `field`."""
    determinant = compute_jacobian(field.with_data(field.grid.build_points("cpu") + field.data)).data
    return {
        name: float((values.data * determinant).sum()) * field.grid.voxel_mm3 for name, values in maps.items()
    }


def _compute_basis_field(structure: Volume, compensating_tissue: Tensor) -> Tensor:
    """Return the curl-free displacement with divergence 1 in `structure`.

    The nearest `compensating_tissue` shrinks by the same total volume.
    """
    local_density = (
        structure.with_data(compensating_tissue).smooth(COMPENSATION_SIGMA_MM).data.clamp(min=1e-4)
    )
    divergence = (
        structure.data
        - compensating_tissue
        * structure.with_data(structure.data / local_density).smooth(COMPENSATION_SIGMA_MM).data
    )
    grid = structure.grid
    axes = [
        2 * torch.pi * torch.fft.fftfreq(n, mm) for n, mm in zip(grid.shape, grid.spacing_mm, strict=True)
    ]
    wave_vectors = torch.stack(torch.meshgrid(*axes, indexing="ij"))
    spectrum = torch.fft.fftn(divergence) / (wave_vectors**2).sum(0).clamp(min=1e-9)
    displacement = torch.fft.ifftn(-1j * wave_vectors * spectrum, dim=(1, 2, 3)).real
    directions = torch.as_tensor(grid.affine[:3, :3] / grid.spacing_mm, dtype=torch.float32)
    return torch.tensordot(directions, displacement, 1)
