"""The analyses of the group level: each turns a cohort into tasks, and their results into outputs."""
