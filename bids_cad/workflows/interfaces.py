"""The Nipype interfaces that process one scan.

Each imports its numerical code inside `compute`, so that the main process does not load PyTorch.
"""

from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from nipype.interfaces.base import File, TraitedSpec, traits

from bids_cad.derivatives.scan import OUTPUT_SUFFIXES, ScanFiles, lock_participant
from bids_cad.execution.interfaces import ThreadLimitedInputs, ThreadLimitedInterface

if TYPE_CHECKING:
    from bids_cad.imaging.volume import Volume

OUTPUT_NAMES = [name for name in OUTPUT_SUFFIXES if not name.endswith("_sidecar")]


class _ScanInputs(ThreadLimitedInputs):
    t1w = File(exists=True, mandatory=True)
    device = traits.Str("auto", usedefault=True, nohash=True)


class _SkullStripInputs(_ScanInputs):
    mask = File(exists=True, desc="a precomputed brain mask, which replaces skull stripping")


class MaskedScanInputs(_ScanInputs):
    """A scan, and its brain mask on the conformed grid."""

    mask = File(exists=True, mandatory=True)


class _MeasureInputs(MaskedScanInputs):
    transform = File(exists=True, mandatory=True)
    engine = traits.Str("torch", usedefault=True, desc="the registration engine that fitted `transform`")
    is_mask_reused = traits.Bool(False, usedefault=True, desc="whether `mask` is another pipeline's")
    tissues = traits.List(File(exists=True), desc="precomputed CSF, GM and WM maps, to replace segmentation")
    files = traits.Any(desc="the ScanFiles to write; by default, files in the node's directory")
    fingerprint = traits.Dict(requires=["files"], desc="if set, it is written to the completion record")


class _MaskOutputs(TraitedSpec):
    mask = File(exists=True)


class TransformOutputs(TraitedSpec):
    """The output of either registration engine."""

    transform = File(exists=True, desc="from the scan to the template, in ITK format")


_MeasureOutputs = type(TraitedSpec)(
    "_MeasureOutputs",
    (TraitedSpec,),
    {"__module__": __name__, "passed": traits.Bool(), **{name: File(exists=True) for name in OUTPUT_NAMES}},
)


class ScanInterface(ThreadLimitedInterface):
    """An interface that reads the input `t1w`."""

    def load_head(self) -> Volume:
        """Return the conformed scan, on the input `device`."""
        from bids_cad.anatomy.conform import conform_scan
        from bids_cad.imaging.device import resolve_device

        return conform_scan(Path(self.inputs.t1w), resolve_device(self.inputs.device))

    def load_head_and_mask(self) -> tuple[Volume, Volume]:
        """Return the conformed scan, and the input `mask` as a boolean volume on its grid."""
        from bids_cad.imaging.nifti import to_volume

        head = self.load_head()
        return head, head.with_data(to_volume(self.inputs.mask).data > 0)


class SkullStrip(ScanInterface):
    """Computes the brain mask, or resamples a precomputed one."""

    input_spec = _SkullStripInputs
    output_spec = _MaskOutputs

    def compute(self, node_directory: Path) -> dict[str, Any]:
        """Write the mask on the conformed grid to `node_directory`."""
        import numpy as np

        from bids_cad.anatomy.reuse import read_mask
        from bids_cad.anatomy.skullstrip import compute_brain_mask
        from bids_cad.derivatives.images import write_image

        head = self.load_head()
        mask = read_mask(Path(self.inputs.mask), head) if self.inputs.mask else compute_brain_mask(head)
        mask_path = node_directory / "mask.nii.gz"
        write_image(mask, mask_path, np.uint8)
        return {"mask": str(mask_path)}


class Register(ScanInterface):
    """Registers the masked brain to the template, with the engine `torch`."""

    input_spec = MaskedScanInputs
    output_spec = TransformOutputs

    def compute(self, node_directory: Path) -> dict[str, Any]:
        """Write the transform to `node_directory`."""
        from bids_cad.anatomy import template
        from bids_cad.anatomy.diffeomorphic import fit_transform
        from bids_cad.anatomy.itk import write_transform

        brain, mask = self.load_head_and_mask()
        brain.data.mul_(mask.data)
        transform = fit_transform(brain, template.load_brain(brain.device))
        transform_path = node_directory / "xfm.h5"
        write_transform(transform, transform_path)
        return {"transform": str(transform_path)}


class Measure(ScanInterface):
    """Corrects the bias field, segments the tissues, and computes the volumes and quality metrics."""

    input_spec = _MeasureInputs
    output_spec = _MeasureOutputs

    def compute(self, node_directory: Path) -> dict[str, Any]:
        """Write the derivatives and then, if the input `fingerprint` is set, their completion record."""
        from bids_cad.anatomy.itk import read_transform
        from bids_cad.anatomy.measurement import measure_scan
        from bids_cad.anatomy.reuse import read_tissues
        from bids_cad.derivatives.images import write_measurement

        head, mask = self.load_head_and_mask()
        to_template = read_transform(Path(self.inputs.transform), head.device)
        tissues = read_tissues(map(Path, self.inputs.tissues), mask) if self.inputs.tissues else None
        measurement = measure_scan(
            head, mask, to_template, tissues, self.inputs.engine, self.inputs.is_mask_reused
        )
        files = self.inputs.files or ScanFiles(node_directory, PurePath(Path(self.inputs.t1w).name))
        if not self.inputs.fingerprint:
            write_measurement(measurement, files)
        else:
            with lock_participant(files.report):
                # A concurrent job may have finished this scan since it was scheduled, and be reading it.
                if not files.is_finished(self.inputs.fingerprint):
                    files.remove_outputs()
                    write_measurement(measurement, files)
                    files.write_record(self.inputs.fingerprint)
        return {"passed": not measurement.reasons, **{name: str(files[name]) for name in OUTPUT_NAMES}}
