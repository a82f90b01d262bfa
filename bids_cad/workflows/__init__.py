"""Nipype graphs, and the two analysis levels that run them."""

# Importing this package disables Nipype's version check, which must happen before Nipype is imported.
import bids_cad.execution  # noqa: F401
