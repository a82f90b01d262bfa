"""Images as tensors on a grid. Only `nifti` and `voxels` import nibabel; the others need torch and NumPy."""
