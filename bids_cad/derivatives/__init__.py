"""Output paths, atomic writes, locks and completion records. No other package builds an output path."""
