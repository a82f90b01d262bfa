"""The T1-weighted scans of a BIDS dataset, and their metadata."""
