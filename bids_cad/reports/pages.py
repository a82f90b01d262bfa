"""Render templates. HTML pages are self-contained, escape all values, and run no script but the viewer."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from bids_cad import __version__
from bids_cad.classifiers.registry import MODEL_SPECS
from bids_cad.derivatives.writing import write_text
from bids_cad.thresholds import AUC, R2, SIGNIFICANCE

MIN_P_VALUE = 0.001
MEASURE_NAMES = {
    "cohens_d": "Cohen's d",
    "cramers_v": "Cramer's V",
    "pearson_r": "Pearson's r",
    "correlation_ratio": "Correlation ratio",
}


def format_number(value: Any, digits: int = 2) -> str:
    """Format `value` with `digits` decimals and thousands separators, or as n/a if it is missing."""
    return "n/a" if pd.isna(value) else f"{value:z,.{digits}f}"


def format_beside_threshold(value: Any, threshold: float, digits: int = 2) -> str:
    """Format `value` with at least `digits` decimals, and more where it would round to `threshold`."""
    while pd.notna(value) and value != threshold and round(value, digits) == threshold:
        digits += 1
    return format_number(value, digits)


def format_interval(row: Mapping[str, Any] | pd.Series, column: str) -> str:
    """Return "LOW to HIGH" for the score `column` of `row`, so that no limit rounds to a verdict's bound."""
    low, high = (row[f"{column}_{limit}"] for limit in ("low", "high"))
    metric = R2 if column.startswith(R2.key) else AUC
    low_text = format_beside_threshold(low, metric.chance)
    return f"{low_text} to {format_beside_threshold(high, metric.smallest_relevant)}"


def format_p_value(value: Any) -> str:
    """Return the p value `value` with its relation, such as "= 0.03" or "< 0.001"."""
    if value < MIN_P_VALUE:
        return f"< {MIN_P_VALUE}"
    return f"= {format_beside_threshold(value, SIGNIFICANCE, 3 if value < 0.01 else 2)}"


def format_estimate(estimate: Mapping[str, float], label: str = "") -> str:
    """Return the `value` of `estimate`, and its limits `low` and `high` in brackets after `label`."""
    value, low, high = (format_number(estimate[key]) for key in ("value", "low", "high"))
    return value if pd.isna(estimate["value"]) else f"{value} ({label}{low} to {high})"


def format_difference(row: Any, label: str = "") -> str:
    """Return the same for a `row` of comparisons.tsv, such that no limit rounds to zero."""
    low, high = (format_beside_threshold(limit, 0) for limit in (row.low, row.high))
    return f"{format_number(row.difference)} ({label}{low} to {high})"


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage that never rounds to 0% or 100%, unless it is exactly that."""
    percent = 100 * float(fraction)
    if 0 < percent < 0.01 or 99.9 < percent < 100:
        return "under 0.01%" if percent < 1 else "over 99.9%"
    # A round figure, such as a prevalence of 12.5%, keeps its digits.
    is_round = abs(percent - round(percent, 1)) < 1e-9
    return f"{percent:.3g}%" if is_round or percent >= 99 else f"{percent:.2g}%"


def format_centile(centile: float) -> str:
    """Return `centile`, without more precision in the tails than norms can have."""
    return "under 1" if centile < 1 else "over 99" if centile > 99 else f"{centile:.0f}"


def format_measurement(value: float) -> str:
    """Return `value` with about three significant digits, and never with an exponent if it is large."""
    return format_number(value, 0) if abs(value) >= 100 else f"{value:.3g}"


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.filters |= {
    "number": format_number,
    "interval": format_interval,
    "p_value": format_p_value,
    "estimate": format_estimate,
    "difference": format_difference,
    "percent": format_percent,
    "centile": format_centile,
    "measurement": format_measurement,
}
_script = (Path(__file__).parent / "templates" / "viewer.js").read_text("utf-8")
_digest = base64.b64encode(hashlib.sha256(_script.encode()).digest()).decode()
_environment.globals |= {
    "script": _script,
    "script_sha256": _digest,
    "model_specs": MODEL_SPECS,
    "measure_names": MEASURE_NAMES,
}


def render_template(template: str, **context: Any) -> str:
    """Render the file `template` of the templates directory with the variables in `context`."""
    return _environment.get_template(template).render(version=__version__, **context)


def write_page(template: str, path: Path, **context: Any) -> None:
    """Render `template` with the variables in `context`, and write it to `path` atomically."""
    write_text(render_template(template, **context), path)


def build_data_uri(content: bytes, image_type: str) -> str:
    """Return a base64 data URI of the image `content`. `image_type` is its MIME subtype, such as png."""
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"
