"""The processing state of a scan, and the causes for which a scan is excluded from a cohort."""

from dataclasses import dataclass
from enum import Enum, auto


class ScanState(Enum):
    """Whether the participant level has results for a scan."""

    FINISHED = auto()
    """The derivatives are up to date. They may still fail quality control."""
    PENDING = auto()
    """The scan would be processed, but this is a dry run or a cost estimate."""
    NOT_PROCESSED = auto()
    """The derivatives are missing or out of date, and this run does not process scans."""
    FAILED = auto()
    """The scan cannot be read, or its processing failed."""


@dataclass(frozen=True)
class ScanStatus:
    """The `state` of a scan. For `NOT_PROCESSED` and `FAILED`, `message` tells the user the cause."""

    state: ScanState
    message: str = ""


FINISHED_STATUS = ScanStatus(ScanState.FINISHED)
PENDING_STATUS = ScanStatus(ScanState.PENDING)
NOT_PROCESSED_STATUS = ScanStatus(ScanState.NOT_PROCESSED, "It has not been processed.")


class ExclusionKind(Enum):
    """The cause for which a participant is excluded, in the order of the checks.

    The column `exclusion` of cohort.tsv stores the name, in lower case. The value labels the flow diagram.
    """

    NO_SCAN = "No scan or measurements"
    SAME_PERSON = "Another ID of the same person"
    NO_LABEL = "No diagnosis, or neither case nor control"
    WHERE_CONDITION = "Inclusion criterion not met"
    MISSING_CONFOUND = "Missing a confound"
    MISSING_CLINICAL = "Missing a clinical predictor"
    CONTRAST_ENHANCED = "Contrast-enhanced scan"
    VISUAL_FAILURE = "Failed visual quality control"
    NOT_PROCESSED = "Scan not processed"
    PROCESSING_FAILURE = "Processing failed"
    QC_FAILURE = "Failed quality control"
    UNUSABLE_FEATURES = "Measurements missing, unreadable or duplicated"
    INVALID_HEAD_SIZE = "Head size missing or impossible"
    UNMATCHED = "Not matched"
    CALIBRATION = "Used to calibrate a new site"
    NOT_APPLICABLE = "The model does not apply"


@dataclass(frozen=True)
class Exclusion:
    """The `kind` of an exclusion, and its `reason` in cohort.tsv.

    The input hash of a stored analysis covers each `reason`, so rewording one invalidates that analysis.
    """

    kind: ExclusionKind
    reason: str

    @property
    def is_quality_failure(self) -> bool:
        """Whether the scan was assessed, by processing or by visual inspection, and failed."""
        return self.kind in (
            ExclusionKind.VISUAL_FAILURE,
            ExclusionKind.PROCESSING_FAILURE,
            ExclusionKind.QC_FAILURE,
        )
