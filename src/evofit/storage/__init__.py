"""Archives, and the journal and checkpoints of a run directory."""

from evofit.storage.archive import read_archive, write_archive
from evofit.storage.files import write_atomically
from evofit.storage.run_directory import RunDirectory, RunRecords, compute_fingerprint, read_run

__all__ = ["RunDirectory", "RunRecords", "compute_fingerprint", "read_archive", "read_run"]
__all__ += ["write_archive", "write_atomically"]
