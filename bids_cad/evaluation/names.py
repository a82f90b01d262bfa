"""The rows of scores.tsv that are not built-in models. This module imports no numerical library."""

SELECTED = "selected"
EXTERNAL = "external"
CONFOUNDS_ONLY = "confounds-only"
QUALITY_ONLY = "quality-only"
CLINICAL = "clinical"
COMBINED = "combined"
