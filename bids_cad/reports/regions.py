"""Regional values on slices of the template. Features are matched with the atlas's regions by name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache

import numpy as np
import pandas as pd
from scipy import ndimage

from bids_cad.data import DIRECTORY
from bids_cad.reports.mosaic import BLUE, VERMILION, Mosaic, Slicer, load_template_brain, read_image

SIDES = {"left": "left", "lh": "left", "l": "left", "right": "right", "rh": "right", "r": "right"}
MEASURES = {"thickness": "thickness", "thickavg": "thickness", "volume": "volume", "vol": "volume"}
MEASURES |= {"area": "area", "surfavg": "area"}
# FreeSurfer's and ENIGMA's names for the regions that CerebrA spells otherwise.
ALIASES = {
    "thalamusproper": "thalamus",
    "thal": "thalamus",
    "hippo": "hippocampus",
    "amyg": "amygdala",
    "accumbensarea": "accumbens",
    "inflatvent": "inferiorlateralventricle",
    "3rdventricle": "thirdventricle",
    "4thventricle": "fourthventricle",
    "ventraldc": "ventraldiencephalon",
    "cerebellumcortex": "cerebellumgraymatter",
}
# A measure with fewer regions is not drawn.
MIN_REGION_COUNT = 6
OPACITY = 0.9


def _parse_name(name: str) -> tuple[str, str, str]:
    """Return the side, the region and the measure in the feature's `name`. Any may be empty."""
    text = re.sub(r"accumbens[\W_]?area", "accumbens", name.lower())
    words = [word for word in re.split(r"[\W_]+", text) if word not in ("", "ctx", "mm3")]
    side = next((SIDES[word] for word in words if word in SIDES), "")
    measure = next((MEASURES[word] for word in words if word in MEASURES), "")
    region = "".join(word for word in words if word not in SIDES and word not in MEASURES)
    return side, ALIASES.get(region, region), measure


@cache
def _load_labels() -> dict[tuple[str, str], list[int]]:
    """Return the atlas labels of each side and region. The side "" has both hemispheres."""
    labels = defaultdict(list)
    for label, name in pd.read_csv(DIRECTORY / "atlas.tsv", sep="\t", index_col="index")["name"].items():
        side, region, _ = _parse_name(name)
        labels[side, region].append(label)
        labels["", region].append(label)
    return dict(labels)


def match_regions(feature_names: Iterable[str]) -> dict[str, dict[str, list[int]]]:
    """Return, for each measure that can be drawn, the atlas labels of its features among `feature_names`.

    Features that name no measure are volumes if others do name one, and otherwise of the measure "".
    """
    matches: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for name in feature_names:
        side, region, measure = _parse_name(name)
        if labels := _load_labels().get((side, region)):
            matches[measure][name] = labels
    if len(matches) > 1 and "" in matches:
        matches["volume"] |= matches.pop("")
    return {
        measure: matches[measure]
        for measure in sorted(matches, reverse=True)
        if len(matches[measure]) >= MIN_REGION_COUNT
    }


@cache
def _load_slices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return slices of the template and of the atlas, and the mask of the regions' borders."""
    brain, mask, affine = load_template_brain()
    slicer = Slicer(mask, affine)
    atlas = slicer(read_image(DIRECTORY / "atlas.nii.gz")[0], interpolate=False).astype(int)
    return slicer(brain), atlas, ndimage.minimum_filter(atlas, 3) != ndimage.maximum_filter(atlas, 3)


def draw_regions(
    values: pd.Series, labels: dict[str, list[int]], limit: float, title: str, outlined: Collection[str] = ()
) -> Mosaic:
    """Colour the regions `labels`, of one measure in `match_regions`, by `values` from -`limit` to `limit`.

    `title` labels the colour bar. The regions of the features `outlined` get a black border.
    """
    brain, atlas, is_border = _load_slices()
    relative = np.full(max(map(max, _load_labels().values())) + 1, np.nan)
    is_outlined = np.zeros(len(relative), bool)
    for name, indices in labels.items():
        relative[indices] = values[name] / limit
        is_outlined[indices] = name in outlined
    colours = _compute_colours(np.nan_to_num(relative))
    mosaic = Mosaic(brain, 0, 400).add_overlay(colours[atlas], (OPACITY * ~np.isnan(relative))[atlas])
    if is_outlined.any():
        mosaic.add_overlay((0, 0, 0), is_border & is_outlined[atlas])
    return mosaic.add_colour_bar(
        _compute_colours(np.linspace(-1, 1, 300)), f"{title}  -{limit:g}", f"+{limit:g}"
    )


def _compute_colours(relative: np.ndarray) -> np.ndarray:
    """Return blue for -1, white for 0 and vermilion for 1."""
    channels = zip(BLUE, (255, 255, 255), VERMILION, strict=True)
    return np.stack([np.interp(relative, (-1, 0, 1), channel) for channel in channels], -1, dtype=np.float32)
