"""Write a scan's measurement. Images are stored as scaled integers, which compress well."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bids_cad.anatomy.itk import write_transform
from bids_cad.anatomy.measurement import Measurement
from bids_cad.data import TISSUES
from bids_cad.derivatives.scan import TISSUE_LABELS, ScanFiles
from bids_cad.derivatives.writing import write_atomically, write_json, write_tsv
from bids_cad.imaging.nifti import save_image, to_image
from bids_cad.imaging.volume import Volume


def write_image(volume: Volume, path: Path, dtype: type = np.float32, step: float | None = None) -> None:
    """Write `volume` atomically as a NIfTI image of `dtype`. `step` is the value of one stored unit."""
    with write_atomically(path) as temporary_path:
        save_image(to_image(volume, dtype, step), temporary_path)


def _compute_tissue_labels(fractions: Tensor) -> Tensor:
    """Return the value in `TISSUE_LABELS` of the largest of the three `fractions` in each voxel.

    `argmax` over the first axis is many times slower.
    """
    csf, grey, white = fractions
    labels = torch.full_like(csf, TISSUE_LABELS["CSF"], dtype=torch.uint8)
    labels.masked_fill_(grey > csf, TISSUE_LABELS["GM"])
    return labels.masked_fill_(white > csf.maximum(grey), TISSUE_LABELS["WM"])


def write_measurement(measurement: Measurement, files: ScanFiles) -> None:
    """Write the images, transforms, sidecars, tables and QC result of `measurement` to `files`."""
    mask = measurement.mask
    segmentation = measurement.segmentation
    fractions = segmentation.brain_fractions.data

    def write_brain_image(data: Tensor, output: str, step: float | None = None) -> None:
        volume = segmentation.brain_fractions.with_data(data).uncrop(segmentation.box, mask.grid)
        write_image(volume, files[output], np.uint8, step)

    write_image(segmentation.head, files["t1w"], np.int16, 2**-10)
    write_image(mask, files["mask"], np.uint8)
    write_brain_image(_compute_tissue_labels(fractions) * mask.data[segmentation.box], "tissues")
    for tissue, fraction in zip(TISSUES, fractions, strict=True):
        write_brain_image(fraction, tissue, 2**-7)
    write_brain_image(segmentation.brain_lesions.data, "lesions", 2**-7)
    write_image(measurement.atlas, files["atlas"], np.uint8)
    write_image(measurement.normalized.compute_z_scores(), files["normalized"], np.int16, 2**-8)
    write_image(measurement.normalized.compute_modulated_grey_matter(), files["modulated"], np.int16, 2**-10)
    write_image(measurement.normalized.compute_log_jacobian(), files["log_jacobian"], np.int16, 2**-10)
    for name, transform in (("to_template", measurement.to_template), ("to_native", measurement.to_native)):
        with write_atomically(files[name]) as temporary_path:
            write_transform(transform, temporary_path)

    sidecars: dict[str, dict[str, Any]] = {
        "t1w": {"SkullStripped": measurement.is_stripped, "Description": "Bias removed; white matter is 1."},
        "normalized": {"SkullStripped": True, "Description": "Z-scored within the brain; zero around it."},
        "modulated": {"Resolution": "2 mm", "Description": "Grey matter times the Jacobian; may exceed 1."},
    }
    for name, sidecar in sidecars.items():
        write_json(sidecar, files[f"{name}_sidecar"])
    write_tsv(measurement.volumes.round(1).reset_index(), files["volumes"])
    write_tsv(measurement.thickness.round(3).reset_index(), files["thickness"])
    files.write_qc(
        measurement.reasons, {name: round(value, 4) for name, value in measurement.quality.items()}
    )
