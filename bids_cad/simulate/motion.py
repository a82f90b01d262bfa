"""Head motion during a 3D acquisition: each segment of k-space is acquired in another pose.

The head nods and shifts. Both are applied as phase ramps, so that no interpolation blurs the image.
"""

import numpy as np
import torch
from torch import Tensor, fft
from torch.nn import functional

from bids_cad.imaging.volume import Volume

SEGMENT_COUNT = 13
# A nod is drawn as the displacement that it causes at this distance from the image's centre.
RADIUS_MM = 70
# The image is extended along the last axis, so that the neck does not wrap around to the top.
PADDING_VOXELS = 8


def add_motion(image: Volume, motion_mm: float, rng: np.random.Generator) -> Volume:
    """Return the magnitude of the RAS `image` under motion, which blurs it and adds ringing and ghosts.

    `motion_mm` is the root mean square displacement from the pose at the centre of k-space. The segments
    follow one another along the second axis, the slow phase encoding of a sagittal MPRAGE.
    """
    if not motion_mm:
        return image
    # The columns are the shifts along the three axes, and the nod.
    poses_mm = rng.normal(size=(SEGMENT_COUNT, 4))
    poses_mm[SEGMENT_COUNT // 2] = 0
    poses_mm *= motion_mm / np.sqrt((poses_mm**2).sum(1).mean())
    data = functional.pad(image.data, (PADDING_VOXELS, PADDING_VOXELS), mode="replicate")
    axes = list(zip(data.shape, image.grid.spacing_mm, strict=True))
    x_frequencies, y_frequencies, z_frequencies = (fft.fftfreq(size, mm) for size, mm in axes)
    _, y_mm, z_mm = ((torch.arange(size) - (size - 1) / 2) * mm for size, mm in axes)
    boundaries = np.linspace(0, len(y_mm), SEGMENT_COUNT + 1)[1:-1].round().astype(int).tolist()
    segments = fft.fftshift(torch.arange(len(y_mm))).tensor_split(boundaries)

    xz_spectrum = fft.fftn(data, dim=(0, 2))
    xy_spectrum = torch.empty_like(xz_spectrum)
    for (x_shift, y_shift, z_shift, nod), lines in zip(poses_mm.tolist(), segments, strict=True):
        # A small rotation is two shears.
        angle = nod / RADIUS_MM
        sheared = xz_spectrum * _build_phase_ramp(torch.outer(z_shift + angle * y_mm, z_frequencies))
        segment = fft.ifft(fft.fft(sheared, dim=1)[:, lines], dim=2)
        segment *= _build_phase_ramp(torch.outer(y_frequencies[lines], y_shift - angle * z_mm))
        xy_spectrum[:, lines] = segment * _build_phase_ramp(x_shift * x_frequencies)[:, None, None]
    magnitude = fft.ifftn(xy_spectrum, dim=(0, 1)).abs()
    return image.with_data(magnitude[..., PADDING_VOXELS:-PADDING_VOXELS].contiguous())


def _build_phase_ramp(cycles: Tensor) -> Tensor:
    return torch.exp(-2j * torch.pi * cycles)
