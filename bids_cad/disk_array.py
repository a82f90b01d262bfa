"""A (participants, voxels) array in a file, for cohorts that do not fit in memory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

CHUNK_COLUMN_COUNT = 2**15
Rows = np.ndarray | slice


@dataclass(frozen=True)
class DiskArray:
    """An array in the file `path`, indexed by rows and an optional column range. Reading returns float32.

    It is read and written, not mapped: a full disk is then an error where a memory map would kill the
    process, and what was read does not count as the process's memory.

    Attributes:
        step: values are stored as whole multiples of it, if `stored_dtype` is an integer type.
    """

    path: Path
    shape: tuple[int, int]
    stored_dtype: type = np.float32
    step: float | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Rows | tuple[Rows, slice]) -> np.ndarray:
        offsets, width = self._compute_offsets(key)
        values: np.ndarray = np.empty((len(offsets), width), self.stored_dtype)
        with self.path.open("rb") as file:
            for offset, row in zip(offsets, values, strict=True):
                file.seek(offset)
                if file.readinto(row.data) != row.nbytes:
                    raise EOFError(
                        f"{self.path} is truncated: expected {row.nbytes} bytes at offset {offset}. "
                        "Delete the work directory (--work-dir) and rerun."
                    )
        return np.multiply(values, self.step, dtype=np.float32) if self.step else values

    def __setitem__(self, key: Rows | tuple[Rows, slice], values: np.ndarray) -> None:
        if self.step:
            limits: np.iinfo = np.iinfo(self.stored_dtype)
            values = np.rint(values / np.float32(self.step)).clip(limits.min, limits.max)
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            for offset, row in zip(self._compute_offsets(key)[0], values, strict=True):
                file.seek(offset)
                file.write(np.ascontiguousarray(row, self.stored_dtype).data)

    def _compute_offsets(self, key: Rows | tuple[Rows, slice]) -> tuple[list[int], int]:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        span = range(self.shape[1])[columns]
        starts = np.arange(len(self))[rows] * self.shape[1] + span.start
        return (starts * np.dtype(self.stored_dtype).itemsize).tolist(), len(span)


Array = np.ndarray | DiskArray


def split_columns(column_count: int) -> list[slice]:
    """Return equal column ranges. Their count is a power of two, so that none spans two maps."""
    chunk_count = 2 ** ((column_count - 1) // CHUNK_COLUMN_COUNT).bit_length()
    return [
        slice(*bounds) for bounds in pairwise(column_count * i // chunk_count for i in range(chunk_count + 1))
    ]


def split_rows(row_count: int, batch_size: int) -> Iterator[slice]:
    """Return consecutive slices of at most `batch_size` rows that cover `row_count` rows."""
    return (slice(start, start + batch_size) for start in range(0, row_count, batch_size))


def select_lattice_columns(brain_mask: np.ndarray, step: int) -> np.ndarray:
    """Return the indices, among the voxels of `brain_mask`, of every `step`th voxel along each axis."""
    lattice = np.zeros_like(brain_mask)
    lattice[..., ::step, ::step, ::step] = True
    return np.flatnonzero(lattice[brain_mask])
