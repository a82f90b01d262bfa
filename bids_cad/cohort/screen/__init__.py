"""Find confounds and family IDs among the unused columns."""
