"""The data of the report's brain viewer, templates/viewer.js. Each volume is one image of stacked slices.

Unlike `nilearn.plotting.view_img`, the viewer names atlas regions, and shares one background among its maps.
"""

import io
from typing import Any

import numpy as np
from PIL import Image

from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.reports import brain_maps
from bids_cad.reports.brain_maps import MAP_STRIDE
from bids_cad.reports.mosaic import load_template_brain, read_image
from bids_cad.reports.pages import build_data_uri

# The brain's bounding box, in voxels of the 1 mm template. The bounds are multiples of MAP_STRIDE.
BOUNDING_BOX = ((22, 172), (22, 208), (4, 164))


def _encode_volume(voxels: np.ndarray, stride: int, image_format: str) -> str:
    """Return a data URI of the axial slices of `voxels`, whose grid has every `stride`th template voxel."""
    cropped = voxels[tuple(slice(start // stride, stop // stride) for start, stop in BOUNDING_BOX)]
    pixels = cropped.T.reshape(-1, len(cropped)).round().clip(0, 255).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return build_data_uri(buffer.getvalue(), image_format)


def _build_layer(name: str, voxels: np.ndarray, limit: float, threshold: float) -> dict[str, Any]:
    """Encode `voxels`, which lie within +/- `limit`, as bytes: value = (byte - 128) * `unit`."""
    return {
        "name": name,
        "unit": limit / 127,
        "threshold": round(threshold, 1),
        "uri": _encode_volume(128 + 127 * voxels / limit, MAP_STRIDE, "png"),
    }


def build_viewer_data(files: AnalysisFiles) -> dict[str, Any] | None:
    """Return the template, the atlas and the maps of the analysis `files`, or None if no image model ran."""
    layers = []
    for name, title in brain_maps.MAP_TITLES.items():
        if files[f"tmap_{name}"].exists():
            t_map, _ = read_image(files[f"tmap_{name}"])
            mask, _ = read_image(files[f"tmask_{name}"])
            abs_t = np.abs(t_map)
            threshold = float(abs_t[mask > 0].min()) if mask.any() else brain_maps.DISPLAY_T_THRESHOLD
            layers.append(_build_layer(f"t-mask: {title.lower()}", t_map, float(abs_t.max()) or 1, threshold))
    if files["gradcam"].exists():
        grad_cam, _ = read_image(files["gradcam"])
        layers.append(_build_layer("Grad-CAM", grad_cam, 1, brain_maps.DISPLAY_GRAD_CAM_THRESHOLD))
    if not layers:
        return None
    brain, _, affine = load_template_brain()
    atlas, region_names = brain_maps.read_map_atlas()
    start, stop = np.array(BOUNDING_BOX).T
    return {
        "size": (stop - start).tolist(),
        "origin": (affine[:3, 3] + start).tolist(),
        "head": _encode_volume(brain, 1, "jpeg"),
        "atlas": _encode_volume(atlas, MAP_STRIDE, "png"),
        "regions": region_names.to_dict(),
        "layers": layers,
    }
