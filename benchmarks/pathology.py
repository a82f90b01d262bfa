"""Simulated pathology and faults on a real head."""

import torch

# Relative to the brain's centre: the parietal and the frontal white matter, and the temporal lobe.
MASS_OFFSETS_MM = ((28, -28, 22), (-24, 36, 16), (38, 2, -12))


def add_mass(head, mask, offset_mm, radius_mm, quantile):
    """Return `head` with a spherical mass, which replaces half of its volume and pushes the rest aside.

    Its intensity is the `quantile` of the brain's: about 0.03 for a cyst, and 0.4 for a solid glioma.
    """
    points = head.grid.build_points("cpu")
    centre = (points[:, mask.data].mean(1) + torch.tensor(offset_mm)).view(3, 1, 1, 1)
    distance_mm = (points - centre).square().sum(0).sqrt().clamp(min=1e-3)
    source_mm = (distance_mm**3 - radius_mm**3 / 2).clamp(min=0) ** (1 / 3)
    interior = (2 * mask.smooth(3).data - 1).clamp(0, 1) * mask.data
    pushed = head.sample(points + (points - centre) * (source_mm / distance_mm - 1) * interior)
    weight = ((radius_mm - distance_mm) / 2 + 0.5).clamp(0, 1) * mask.data
    return head.with_data(pushed.lerp(head.data[mask.data][::7].quantile(quantile), weight))


def cut_vertex(head, tissue_mask, depth_mm):
    """Return `head` without the slices above the top `depth_mm` of `tissue_mask`, to the nearest slice."""
    stop = tissue_mask.find_bounding_box()[2].stop - round(depth_mm / head.grid.spacing_mm[2])
    return head.crop((*(slice(0, size) for size in head.grid.shape[:2]), slice(0, stop)))


def add_noise(head, mask, fraction):
    """Return `head` with Rician noise, whose SD is `fraction` of the intensity of white matter."""
    noise_sd = fraction * head.data[mask.data][::7].quantile(0.85)
    real, imaginary = noise_sd * torch.randn(2, *head.grid.shape, generator=torch.Generator().manual_seed(0))
    return head.with_data(torch.hypot(head.data + real, imaginary))
