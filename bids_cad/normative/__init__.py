"""The distribution of each feature among controls, given the confounds, and deviations from it."""
