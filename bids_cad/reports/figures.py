"""Render Matplotlib figures for the HTML report, and as publication-quality files."""

import io
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_bytes
from bids_cad.reports.pages import build_data_uri

# From Okabe and Ito's colour-blind-safe palette. No series differs from another by its colour alone.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREY = "#738091"
PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")
PAGE_DPI = 100
PRINT_DPI = 300
PNG_OPTIONS = {"compress_level": 3}
# A scatter plot with more points is rasterized, because its PDF would be slow to write and to open.
MAX_VECTOR_POINTS = 500


def render_figure(figure: Figure, image_format: str = "png", dpi: int = PRINT_DPI) -> bytes:
    """Return `figure` encoded in `image_format`, "png" or "pdf". The bytes are reproducible."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        for collection in axes.collections:
            collection.set_rasterized(np.shape(collection.get_offsets())[0] > MAX_VECTOR_POINTS)
    _freeze_layout(figure, dpi)
    buffer = io.BytesIO()
    reproducible_metadata = {"Software" if image_format == "png" else "CreationDate": None}
    options: dict[str, Any] = {"pil_kwargs": PNG_OPTIONS} if image_format == "png" else {}
    # Embed TrueType fonts: journals reject the default, Type 3.
    with mpl.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=image_format, dpi=dpi, metadata=reproducible_metadata, **options)
    return buffer.getvalue()


def _freeze_layout(figure: Figure, dpi: int) -> None:
    """Lay `figure` out once. With any layout engine, even "none", `savefig` draws a figure twice."""
    if engine := figure.get_layout_engine():
        original_dpi = figure.dpi
        figure.set_dpi(dpi)
        engine.execute(figure)
        figure.set_dpi(original_dpi)
        with mpl.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)


def write_figures(figures: dict[str, Figure], files: AnalysisFiles) -> dict[str, dict[str, object]]:
    """Write `figures` as PNG and PDF, and return each one's data `uri` and `width` in CSS pixels, by name."""
    embedded = {}
    for name, figure in figures.items():
        write_bytes(png := render_figure(figure), files[f"{name}.png"])
        write_bytes(render_figure(figure, "pdf"), files[f"{name}.pdf"])
        embedded[name] = {"uri": build_data_uri(png, "png"), "width": round(PAGE_DPI * figure.get_figwidth())}
    return embedded
