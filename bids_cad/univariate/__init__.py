"""Tests of the difference between cases and controls in each feature or voxel, given the confounds."""
