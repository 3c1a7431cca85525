"""An objective that runs a program without a shell, with a directory of logs for each trial."""

import itertools
import json
import math
import os
import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from evofit.parallel import TaskFailure
from evofit.search.monitor import Monitor, TrialPruned
from evofit.search.programs.command import CommandTemplate
from evofit.search.programs.manifest import ProgramManifest
from evofit.search.programs.output import (
    LogTailer,
    ScoreMatch,
    ScorePattern,
    find_last_number,
    read_last_lines,
)
from evofit.search.programs.process import launch_program
from evofit.search.trial import Value
from evofit.space import Params
from evofit.utils.errors import EvofitError

OUTPUT_LOG, ERROR_LOG = "output.log", "errors.log"
EDITED_FILES_KEY = "edited_files"  # in the extras of a trial that failed for that reason
_TAIL_LINE_COUNT = 15
_POLL_SECONDS = 0.01


@dataclass
class ProgramObjective:
    """Its paths are absolute, because a worker on a cluster has its own working directory.

    Attributes:
        pattern: finds the scores. If None, the score is the last number on standard output.
        prune: whether to report each match to the monitor.
        allow_edits: whether a trial keeps its score if the program's files have changed.
        environment: variables to set for the program; None unsets one.
    """

    __name__ = "Program"  # the objective's name in run.json, which never changes

    command: CommandTemplate
    pattern: ScorePattern | None
    manifest: ProgramManifest
    prune: bool
    allow_edits: bool
    study_directory: Path
    working_directory: Path
    environment: dict[str, str | None]

    def __call__(self, params: Params, monitor: Monitor) -> Value | TaskFailure:
        directory = _create_empty_directory(
            get_trial_directory(self.study_directory, monitor.number)
        )
        with _acquire_worker_index(self.study_directory / ".workers") as worker:
            monitor.record(folder=directory, worker=worker)
            self.manifest.begin_trial()
            try:
                try:
                    return self._run_program(params, monitor, directory, worker)
                finally:
                    self._check_unedited(monitor)
            except EvofitError as error:
                return TaskFailure(str(error), read_log_tails(directory))

    def _check_unedited(self, monitor: Monitor) -> None:
        if (edited := self.manifest.find_edits()) and not self.allow_edits:
            monitor.record(**{EDITED_FILES_KEY: edited})
            raise EvofitError(f"{edited[0]} was edited while the study ran")

    def _run_program(self, params: Params, monitor: Monitor, directory: Path, worker: int) -> Value:
        built_in = {"trial": str(monitor.number), "folder": str(directory), "worker": str(worker)}
        arguments = self._write_inputs(params, built_in, directory)
        variables = {f"EVOFIT_{name.upper()}": text for name, text in built_in.items()}
        # Python buffers output to a file, which would delay pruning.
        merged = {"PYTHONUNBUFFERED": "1", **os.environ, **self.environment, **variables}
        environment = {name: text for name, text in merged.items() if text is not None}
        with ExitStack() as stack:
            stdout = stderr = stack.enter_context((directory / OUTPUT_LOG).open("wb"))
            if self.pattern is None:  # numbers in warnings and progress bars are not scores
                stderr = stack.enter_context((directory / ERROR_LOG).open("wb"))
            launch = launch_program(arguments, self.working_directory, environment, stdout, stderr)
            try:
                process = stack.enter_context(launch)
            except OSError as error:
                name = error.filename or arguments[0]
                raise EvofitError(f"Cannot run {name}: {error.strerror}") from None
            match = self._report_scores(process, directory, monitor) if self.pattern else None
            if code := process.wait():
                cause = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
                raise EvofitError(f"The program {cause}")
            if self.pattern is None:
                match = find_last_number(read_last_lines(directory / OUTPUT_LOG))
                monitor.record(**{"score_line": match.line[-200:]} if match else {})
            return self._get_final_score(match)

    def _get_final_score(self, match: ScoreMatch | None) -> Value:
        if match is None:
            expected = "nothing that --pattern matches" if self.pattern else "no number"
            raise EvofitError(f"The program printed {expected}")
        if match.scores is None:
            remedy = "" if self.pattern else ". If that is not the score, give --pattern"
            raise EvofitError(
                f"The program's last score is not a number: {match.line!r:.200}{remedy}"
            )
        if any(math.isnan(score.value) for score in match.scores):
            raise EvofitError("The program's score is NaN")
        return self._convert_scores(match)

    def _convert_scores(self, match: ScoreMatch) -> Value:
        """Return the scores in the study's units."""
        assert match.scores
        values = [score.value for score in match.scores]
        if all(map(math.isfinite, values)):  # NaN and infinity are printed without a unit
            units = self.manifest.get_units([score.unit for score in match.scores])
            for j, (score, unit) in enumerate(zip(match.scores, units, strict=True)):
                if (value := score.convert_to(unit)) is None:
                    raise EvofitError(
                        f"The score in {match.line!r:.200} has the unit {score.unit!r}, but "
                        f"earlier scores have {unit!r}. Print every score in one unit"
                    )
                values[j] = value
        return tuple(values) if len(values) > 1 else values[0]

    def _write_inputs(self, params: Params, built_in: dict[str, str], directory: Path) -> list[str]:
        """Write the trial's files, and return its arguments."""
        values = {**params, **built_in, "params": str(directory / "params.json")}
        Path(values["params"]).write_text(json.dumps(params, default=str))
        if self.command.config_name is not None:
            values["config"] = str(directory / f"config{Path(self.command.config_name).suffix}")
            Path(values["config"]).write_bytes(self.command.render_config(values))
        arguments = self.command.render_arguments(values)
        (directory / "command.json").write_text(json.dumps(arguments))
        return arguments

    def _report_scores(
        self, process: subprocess.Popen[bytes], directory: Path, monitor: Monitor
    ) -> ScoreMatch | None:
        """Report each match as it is printed, until the program exits, and return the last."""
        assert self.pattern
        last: ScoreMatch | None = None
        last_step, has_exited = -math.inf, False
        with (directory / OUTPUT_LOG).open("rb") as file:
            tailer = LogTailer(file)
            while not has_exited:
                time.sleep(_POLL_SECONDS)
                has_exited = process.poll() is not None
                for line in tailer.read_new_lines(is_final=has_exited):
                    matches = list(self.pattern.parse_line(line))
                    if not matches and last and last.is_retracted_by(line):
                        last = ScoreMatch(None, line, last.prefixes)
                    for last in matches:
                        if last.scores is None:  # a header, unless it stays the last match
                            continue
                        monitor.record(**last.extras or {})
                        # A summary may repeat an earlier step, or have none.
                        step = self.pattern.get_next_step(last_step, last.step)
                        if self.prune and step > last_step:
                            # Pruning after the exit would save nothing, and lose the score.
                            with suppress(TrialPruned) if has_exited else nullcontext():
                                monitor.report(self._convert_scores(last), last_step := step)
        return last


def _create_empty_directory(directory: Path) -> Path:
    """The directory of an unfinished trial with the same number is renamed, not deleted."""
    if directory.exists():
        names = (directory.with_name(f"{directory.name}.earlier-{k}") for k in itertools.count(1))
        directory.rename(next(name for name in names if not name.exists()))
    directory.mkdir(parents=True)
    return directory


@contextmanager
def _acquire_worker_index(lock_directory: Path) -> Iterator[int]:
    """Yield the lowest index that no running trial on this machine has locked."""
    lock_directory.mkdir(exist_ok=True)
    for index in itertools.count():
        try:
            lock = FileLock(lock_directory / f"{platform.node()}-{index}", timeout=0).acquire()
        except Timeout:
            continue
        with lock:
            yield index
        return


def get_trial_directory(study_directory: Path, number: int) -> Path:
    return study_directory / "trials" / str(number)


def read_log_tails(directory: Path) -> str:
    """Return the last lines of a trial's logs, which replace a traceback."""
    return "\n".join(
        line
        for path in (directory / OUTPUT_LOG, directory / ERROR_LOG)
        if path.exists() and (lines := read_last_lines(path)[-_TAIL_LINE_COUNT:])
        for line in (f"{path} ends:", *(f"  {line[-300:]}" for line in lines))
    )
