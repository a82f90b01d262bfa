"""The `bids-cad-simulate` command: multi-site datasets with a known ground truth."""
