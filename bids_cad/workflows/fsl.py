"""Registration by FSL, as in Messina et al. 2021: FLIRT on the brain, then FNIRT on the whole head."""

import os
import shutil
from pathlib import Path
from typing import Any

from nipype.interfaces import fsl
from nipype.interfaces.base import File, TraitedSpec

from bids_cad.errors import UsageError
from bids_cad.execution.fsl import SiblingInputCommand, build_search_path
from bids_cad.execution.interfaces import ThreadLimitedInputs, ThreadLimitedInterface
from bids_cad.workflows.interfaces import MaskedScanInputs, ScanInterface, TransformOutputs

FNIRT_CONFIG = "T1_2_MNI152_2mm"
INSTALLATION_ADVICE = (
    "Install FSL (https://fsl.fmrib.ox.ac.uk/fsl/docs; free for non-commercial use) and set FSLDIR, as "
    "`module load fsl` does on many clusters. In a container, bind that directory too. Or use "
    "--registration torch."
)


def find_config_file() -> Path:
    """Return the path of FNIRT's configuration under FSLDIR, whether or not it exists."""
    return Path(os.environ.get("FSLDIR", ""), "etc", "flirtsch", f"{FNIRT_CONFIG}.cnf")


def list_missing_components() -> list[str]:
    """Return the names of the required FSL programs and files that are not installed."""
    missing = [name for name in ("flirt", "fnirt") if not shutil.which(name, path=build_search_path())]
    if not find_config_file().is_file():
        missing.append(f"$FSLDIR/etc/flirtsch/{FNIRT_CONFIG}.cnf")
    return missing


def require_fsl() -> None:
    """Raise `UsageError` unless every required part of FSL is installed."""
    if missing := list_missing_components():
        raise UsageError(
            f"--registration fsl needs FSL, and cannot find {', '.join(missing)}. {INSTALLATION_ADVICE}"
        )


class Flirt(SiblingInputCommand, fsl.FLIRT):
    """FSL's affine registration."""

    input_spec = fsl.FLIRT.input_spec


class Fnirt(SiblingInputCommand, fsl.FNIRT):
    """FSL's nonlinear registration."""

    input_spec = fsl.FNIRT.input_spec


class _PrepareForFslOutputs(TraitedSpec):
    head = File(exists=True)
    brain = File(exists=True)
    reference_head = File(exists=True)
    reference_brain = File(exists=True)
    reference_mask = File(exists=True)


class PrepareForFsl(ScanInterface):
    """Writes the moving and reference images of FLIRT and FNIRT."""

    input_spec = MaskedScanInputs
    output_spec = _PrepareForFslOutputs

    def compute(self, node_directory: Path) -> dict[str, Any]:
        """Write each image to `node_directory`, under the name of its output."""
        from bids_cad.anatomy.fsl import build_registration_inputs
        from bids_cad.derivatives.images import write_image

        outputs = {}
        for name, image in build_registration_inputs(*self.load_head_and_mask()).items():
            path = node_directory / f"{name}.nii.gz"
            write_image(image, path)
            outputs[name] = str(path)
        return outputs


class _FnirtToItkInputs(ThreadLimitedInputs):
    field = File(exists=True, mandatory=True, desc="FNIRT's displacement field")
    matrix = File(exists=True, mandatory=True, desc="FLIRT's affine matrix")
    head = File(exists=True, mandatory=True, desc="the moving image")


class FnirtToItk(ThreadLimitedInterface):
    """Converts the results of FLIRT and FNIRT to one ITK transform."""

    input_spec = _FnirtToItkInputs
    output_spec = TransformOutputs

    def compute(self, node_directory: Path) -> dict[str, Any]:
        """Write the transform to `node_directory`."""
        from bids_cad.anatomy.fsl import read_fnirt
        from bids_cad.anatomy.itk import write_transform

        transform = read_fnirt(self.inputs.field, self.inputs.matrix, self.inputs.head)
        transform_path = node_directory / "xfm.h5"
        write_transform(transform, transform_path)
        return {"transform": str(transform_path)}
