"""Transforms as ITK composite .h5 files, which antsApplyTransforms and nitransforms read."""

import io
from pathlib import Path

import h5py
import numpy as np
import torch
from isal import isal_zlib

from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.volume import Device, Volume

# ITK's world coordinates are LPS, and NIfTI's are RAS. The matrix is its own inverse.
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
RAS_TO_LPS_SIGNS = RAS_TO_LPS.diagonal()[:3, None, None, None].astype(np.float32)
AFFINE_TYPE = "AffineTransform_float_3_3"
FIELD_TYPE = "DisplacementFieldTransform_float_3_3"
# Rounding the displacements to this step, far below their accuracy, halves the compressed size.
QUANTIZATION_STEP_MM = 1 / 256


def write_transform(transform: Transform, path: Path) -> None:
    """Write `transform` to `path` as a composite of an affine matrix and a displacement field."""
    matrix = RAS_TO_LPS @ transform.matrix @ RAS_TO_LPS
    grid = transform.field.grid
    voxel_to_lps = RAS_TO_LPS @ grid.affine
    direction = voxel_to_lps[:3, :3] / grid.spacing_mm
    scales = RAS_TO_LPS_SIGNS / np.float32(QUANTIZATION_STEP_MM)
    vectors = (np.rint(transform.field.numpy() * scales) * np.float32(QUANTIZATION_STEP_MM)).T
    components = [
        (AFFINE_TYPE, np.zeros(3), np.r_[matrix[:3, :3].ravel(), matrix[:3, 3]]),
        (
            FIELD_TYPE,
            np.r_[grid.shape, voxel_to_lps[:3, 3], grid.spacing_mm, direction.ravel()],
            vectors.ravel(),
        ),
    ]
    # ITK applies the last transform of a composite first.
    if not transform.field_first:
        components.reverse()
    # The file is built in memory: HDF5 can crash on a full disk, and its locks fail on some file systems.
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        string_dtype = h5py.string_dtype("ascii")
        file.create_dataset(
            "TransformGroup/0/TransformType", data=["CompositeTransform_float_3_3"], dtype=string_dtype
        )
        for index, (transform_type, fixed_parameters, parameters) in enumerate(components, 1):
            group = file.create_group(f"TransformGroup/{index}")
            group.create_dataset("TransformType", data=[transform_type], dtype=string_dtype)
            group.create_dataset("TransformFixedParameters", data=fixed_parameters)
            _write_compressed(group, "TransformParameters", parameters.astype(np.float32, copy=False))
    path.write_bytes(buffer.getbuffer())


def _write_compressed(group: h5py.Group, name: str, values: np.ndarray) -> None:
    """Write the 1D `values` as a dataset with HDF5's shuffle and gzip filters.

    The filters are applied here, since ISA-L is several times as fast as the zlib that HDF5 calls.
    """
    dataset = group.create_dataset(
        name, values.shape, values.dtype, chunks=values.shape, compression="gzip", shuffle=True
    )
    shuffled = values.view(np.uint8).reshape(-1, values.itemsize).T.copy()
    dataset.id.write_direct_chunk((0,), isal_zlib.compress(shuffled, 1))


def read_transform(path: Path, device: Device = "cpu") -> Transform:
    """Read a file that `write_transform` wrote, with its displacement field on `device`."""
    with h5py.File(io.BytesIO(Path(path).read_bytes())) as file:
        first_group = file["TransformGroup/1"]
        second_group = file["TransformGroup/2"]
        field_first = first_group["TransformType"][0].decode() == AFFINE_TYPE
        affine_group, field_group = (
            (first_group, second_group) if field_first else (second_group, first_group)
        )
        parameters = affine_group["TransformParameters"][:]
        shape, origin, spacing_mm, direction = np.split(field_group["TransformFixedParameters"][:], [3, 6, 9])
        vectors = field_group["TransformParameters"][:].reshape(*shape[::-1].astype(int), 3)
    matrix = np.eye(4)
    matrix[:3] = np.c_[parameters[:9].reshape(3, 3), parameters[9:]]
    voxel_to_lps = np.eye(4)
    voxel_to_lps[:3] = np.c_[direction.reshape(3, 3) * spacing_mm, origin]
    data = torch.from_numpy(np.ascontiguousarray(vectors.T, np.float32) * RAS_TO_LPS_SIGNS)
    return Transform(
        RAS_TO_LPS @ matrix @ RAS_TO_LPS, Volume(data.to(device), RAS_TO_LPS @ voxel_to_lps), field_first
    )
