"""From scans and tables to a cohort: its participants, features, confounds and families."""
