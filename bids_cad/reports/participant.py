"""The HTML report of one participant's processed scans."""

import glob
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bids_cad.anatomy.limits import LIMITS_BY_ENGINE
from bids_cad.cohort.freesurfer.agreement import compare_volumes
from bids_cad.cohort.freesurfer.recons import Recons
from bids_cad.data import DIRECTORY
from bids_cad.derivatives.group import INDIVIDUAL_DIRECTORY
from bids_cad.derivatives.scan import ALGORITHM_VERSION, ScanFiles, list_report_scans, lock_participant
from bids_cad.derivatives.writing import remove_files, write_text
from bids_cad.reports.mosaic import ORANGE, SKY, VERMILION, Mosaic, Slicer, read_image
from bids_cad.reports.pages import render_template, write_page

# The template's intensity at the boundary between grey and white matter.
TEMPLATE_WHITE_THRESHOLD = 190
TISSUE_COLOURS = {"CSF": SKY, "GM": ORANGE, "WM": (255, 255, 255)}
LESION_COLOUR = (204, 60, 167)
LINKS_PATTERN = re.compile(r'</h1>(<p id="individual-reports">.*?</p>)?')


def write_participant_report(path: Path, recons: Recons) -> None:
    """Write the report `path`, OUTPUT_DIR/sub-X.html, if the participant has a recorded scan.

    Volumes are compared with FreeSurfer's for the sessions that `recons` contains.
    """
    if not list_report_scans(path):
        return
    with lock_participant(path):
        remove_files([path])
        sections = (_build_scan_section(files, recons) for files in list_report_scans(path))
        write_page("participant.html", path, subject=path.stem, scans=sections)
    link_individual_reports(path)


def link_individual_reports(path: Path) -> None:
    """Make the scan report `path` link to each of its participant's individual reports.

    The links are edited in place, since drawing the report again would take seconds.
    """
    pages = sorted(path.parent.glob(f"group/*/{INDIVIDUAL_DIRECTORY}/{glob.escape(path.name)}"))
    if pages:
        links = render_template(
            "parts/individual_links.html", pages=[page.relative_to(path.parent) for page in pages]
        )
        with lock_participant(path):
            text = path.read_text("utf-8")
            if (linked := LINKS_PATTERN.sub(lambda _: f"</h1>{links.strip()}", text, 1)) != text:
                write_text(linked, path)


def _build_scan_section(files: ScanFiles, recons: Recons) -> dict[str, Any]:
    section = {"name": files.name, "qc": files.read_qc()}
    if files.is_bad:
        return section
    engine = files.fingerprint["registration"]
    return section | {
        "mosaics": _draw_mosaics(files),
        "volumes": files.read_volumes(),
        "thickness": files.read_thickness(),
        # An earlier version had other limits, which its failure reasons quote.
        "limits": LIMITS_BY_ENGINE[engine] if files.version == ALGORITHM_VERSION else {},
        "freesurfer_comparison": compare_volumes(files, recons),
        "fingerprint": files.fingerprint,
    }


@cache
def _load_template_slices() -> tuple[Slicer, np.ndarray]:
    """Return the template's slicer, and its white matter mask on those slices."""
    mask, affine = read_image(DIRECTORY / "brain_mask.nii.gz")
    slicer = Slicer(mask, affine)
    return slicer, slicer(read_image(DIRECTORY / "T1w.nii.gz")[0] * mask) > TEMPLATE_WHITE_THRESHOLD


def _draw_mosaics(files: ScanFiles) -> dict[str, str]:
    """Return the data URIs of the scan's quality control mosaics, by name."""
    mask, affine = read_image(files["mask"])
    slicer = Slicer(mask, affine)
    head = slicer(read_image(files["t1w"])[0])
    in_brain = slicer(mask) > 0.5
    tissues, atlas = (
        slicer(read_image(files[name])[0], interpolate=False).astype(int) for name in ("tissues", "atlas")
    )
    tissue_colours = np.zeros((len(TISSUE_COLOURS) + 1, 3))
    for tissue, label in files.tissue_labels.items():
        tissue_colours[label] = TISSUE_COLOURS[tissue]
    # A region has the same colour in both hemispheres.
    region_colours = np.random.default_rng(1).uniform(40, 255, (51, 3))
    template_slicer, template_white = _load_template_slices()
    normalized = template_slicer(read_image(files["normalized"])[0])

    def draw_head() -> Mosaic:
        return Mosaic(head, 0, 1.25)

    tissue_mosaic = draw_head().add_overlay(tissue_colours[tissues], 0.45 * (tissues > 0))
    if "lesions" in files:
        tissue_mosaic.add_overlay(LESION_COLOUR, 0.8 * (slicer(read_image(files["lesions"])[0]) > 0.5))
    return {
        "mask": draw_head().add_outline(ORANGE, in_brain).to_data_uri(),
        "tissues": tissue_mosaic.to_data_uri(),
        "atlas": draw_head().add_overlay(region_colours[atlas % 51], 0.6 * (atlas > 0)).to_data_uri(),
        "registration": Mosaic(np.where(normalized == 0, -3, normalized), -3, 2)
        .add_outline(VERMILION, template_white)
        .to_data_uri(),
    }
