"""The stored format of saved models and calibrations: JSON and plain arrays, with explicit keys."""
