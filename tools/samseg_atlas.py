"""Read the probabilistic atlas of SAMSEG (Puonti et al. 2016), a tetrahedral mesh, from the samseg wheel."""

import gzip
import zipfile

import nibabel as nib
import numpy as np
import torch

from bids_cad.imaging.volume import Volume

ATLAS_DIRECTORY = "samseg/atlas/20Subjects_smoothing2_down2_smoothingForAffine2/"


def read_mesh(text):
    """Return the voxel coordinates and the label probabilities of each vertex, and the tetrahedra."""
    lines = text.splitlines()
    vertex_count = int(lines[0].split(":")[1])
    label_count = int(lines[2].split(":")[1])

    def read_vertex_table(heading, column_count):
        start = 1 + next(index for index, line in enumerate(lines) if line.startswith(heading))
        return np.loadtxt(lines[start : start + vertex_count], usecols=range(1 + column_count))

    positions = read_vertex_table("Reference position", 3)
    vertex_ids = np.loadtxt([line for line in lines if "TETRAHEDRON" in line], usecols=range(2, 6))
    probabilities = read_vertex_table("Point parameters", label_count)[:, 1:]
    return positions[:, 1:], probabilities, np.searchsorted(positions[:, 0], vertex_ids)


def rasterize_mesh(positions, values, tetrahedra, shape):
    """Interpolate the (vertices, channels) `values` linearly within `tetrahedra`, onto a grid of `shape`."""
    result = np.zeros((*shape, values.shape[1]), np.float32)
    for vertices in tetrahedra[values[tetrahedra].max((1, 2)) > 0.01]:
        corners = positions[vertices]
        start = np.ceil(corners.min(0)).astype(int).clip(0)
        stop = np.minimum(np.floor(corners.max(0)).astype(int) + 1, shape)
        voxels = np.indices((stop - start).clip(0)).reshape(3, -1).T + start
        weights = (voxels - corners[0]) @ np.linalg.inv(corners[1:] - corners[0])
        weights = np.column_stack([1 - weights.sum(1), weights])
        is_inside = (weights > -1e-6).all(1)
        result[tuple(voxels[is_inside].T)] = weights[is_inside] @ values[vertices]
    return np.moveaxis(result, -1, 0)


def load_weighted_probabilities(wheel_path, channels):
    """Return a volume with a channel for each of `channels`: a weighted sum of the label probabilities.

    Each channel is a dict of weights, by FreeSurfer label.
    """
    root = zipfile.Path(wheel_path, ATLAS_DIRECTORY)
    table = np.loadtxt((root / "compressionLookupTable.txt").open(), int, usecols=(0, 1))
    labels = table[table[:, 1].argsort(), 0]
    weights = np.array([[channel.get(label, 0) for channel in channels] for label in labels])
    mesh_text = gzip.decompress((root / "atlas_level2.txt.gz").read_bytes()).decode()
    positions, probabilities, tetrahedra = read_mesh(mesh_text)
    grid = nib.Nifti1Image.from_bytes(gzip.decompress((root / "template.nii.gz").read_bytes()))
    values = rasterize_mesh(positions, probabilities @ weights, tetrahedra, grid.shape)
    return Volume(torch.from_numpy(values.copy()), grid.affine)
