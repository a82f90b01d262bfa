"""Read the voxels of an image file as a NumPy array, without importing torch."""

import zlib
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage

# What opening or reading a corrupt image raises. The stubs of isal declare IsalError as an instance.
READ_ERRORS: tuple[Any, ...] = (OSError, EOFError, ImageFileError, HeaderDataError, zlib.error, IsalError)


def read_stored_voxels(image: SpatialImage) -> np.ndarray:
    """Return the voxels of the file of `image`: float32 if they are scaled, and otherwise in the stored type.

    A .nii.gz file is decompressed with ISA-L, which is about three times as fast as zlib.
    """
    path = str(image.get_filename())
    if not (isinstance(image, nib.Nifti1Image) and path.endswith(".gz")):
        return np.asarray(image.dataobj)
    with igzip.open(path) as stream:
        proxy: Any = image.from_stream(stream).dataobj
        return np.asarray(proxy, None if (proxy.slope, proxy.inter) == (1, 0) else np.float32)
