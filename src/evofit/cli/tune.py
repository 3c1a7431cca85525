"""`evofit tune`."""

import hashlib
import json
import os
import shutil
import sys
import warnings
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from evofit.cli.common import (
    REPORT_FILENAME,
    Printer,
    check_run_directory,
    connect_scheduler,
    has_run,
    make_printer,
)
from evofit.search.ask_tell import Search
from evofit.search.loop import AllTrialsFailedError
from evofit.search.optimize import minimize
from evofit.search.programs.command import CommandTemplate, parse_starting_point
from evofit.search.programs.manifest import MANIFEST_FILENAME, ProgramManifest, find_program_files
from evofit.search.programs.output import ScorePattern, find_score_label
from evofit.search.programs.program import (
    EDITED_FILES_KEY,
    ProgramObjective,
    get_trial_directory,
    read_log_tails,
)
from evofit.search.result import Result
from evofit.search.study import COMMAND_KEY, TEMPLATE_KEY
from evofit.search.trial import Trial
from evofit.space import Params, Space
from evofit.space.toml_reader import read_space
from evofit.storage import RunRecords, read_run
from evofit.storage.run_directory import HEADER_FILENAME, JOURNAL_FILENAME
from evofit.utils.concurrency import THREAD_VARIABLES, count_usable_cores, resolve_n_jobs
from evofit.utils.errors import EvofitError
from evofit.utils.formatting import format_list

_STUDY_FILES = "trials", HEADER_FILENAME, JOURNAL_FILENAME, MANIFEST_FILENAME, REPORT_FILENAME
_MAX_PRINTED_SOURCES = 5
_EDIT_REMEDY = (
    "Scores of two versions are not comparable: revert the change, choose another --out, or pass "
    "--allow-edits if it does not affect the score."
)


def run_command(args: Namespace) -> None:
    print_lines = make_printer(args)
    space = read_space(args.space)
    command = CommandTemplate(_get_program_arguments(args), args.template, space)
    pattern = None if args.pattern is None else ScorePattern(args.pattern)
    directions = _resolve_directions(args, pattern)
    if args.grace and pattern is None:
        raise EvofitError("--grace needs --pattern: without it, no trial is pruned.")
    is_resuming = has_run(args.out)
    if not is_resuming and (args.out / "trials").exists():
        raise EvofitError(f"{args.out / 'trials'} exists already. Choose another --out.")
    directory = args.out
    check_run_directory(directory, print_lines)
    starting_points = [parse_starting_point(point, space) for point in args.start or ()]
    program = ProgramObjective(
        command,
        pattern,
        _check_program_files(args, command, space, print_lines),
        prune=not args.no_prune,
        allow_edits=args.allow_edits,
        study_directory=directory.resolve(),
        working_directory=Path.cwd(),
        environment=_compute_thread_limits(args),
    )
    template_hash = hashlib.sha256(command.template.encode(errors="surrogateescape")).hexdigest()
    try:
        with connect_scheduler(args.scheduler) as executor:
            result = minimize(
                program,
                space,
                args.trials,
                time_budget=args.time,
                optimizer=args.optimizer,
                seed=args.seed if is_resuming else args.seed or 0,
                direction=directions,
                grace=args.grace or 0,
                starting_points=starting_points,
                callbacks=[partial(_print_trial, print_lines, directory, set()), _stop_if_edited],
                n_jobs=args.jobs,
                executor=executor,
                trial_timeout=args.trial_timeout,
                run_dir=directory,
                run_settings={
                    COMMAND_KEY: json.dumps(command.arguments),
                    TEMPLATE_KEY: template_hash[:16],
                    "pattern": args.pattern,
                },
                verbose=0,
            )
    except AllTrialsFailedError as error:
        if args.quiet and error.first_trial.traceback:  # otherwise they have been shown
            print(error.first_trial.traceback, file=sys.stderr)
        raise
    finally:
        if has_run(directory):
            program.manifest.untrack_outputs()
    _report_result(result, directory, print_lines)


def _get_program_arguments(args: Namespace) -> list[str]:
    arguments: list[str] = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not arguments:
        raise EvofitError("Name the program after --, as in: -- python train.py --rate {rate}")
    name = arguments[0]
    if args.scheduler is None and "{" not in name.split(" ")[0] and shutil.which(name) is None:
        if Path(name).is_file():
            raise EvofitError(f"{name} cannot be run by itself. Put its interpreter before it.")
        hint = " No shell is used, so do not quote the whole command." if " " in name else ""
        raise EvofitError(f"No program {name!r} was found.{hint}")
    return arguments


def _resolve_directions(args: Namespace, pattern: ScorePattern | None) -> list[str]:
    count = pattern.objective_count if pattern else 1
    if args.directions is None:
        return ["maximize" if args.maximize else "minimize"] * count
    if args.maximize:
        raise EvofitError("Give --maximize or --directions, not both.")
    if len(args.directions) != count:
        raise EvofitError(
            f"--directions needs {count} values, one per score; got {args.directions}."
        )
    return list(args.directions)


def _compute_thread_limits(args: Namespace) -> dict[str, str | None]:
    """Return the program's thread variables: the user's, or an equal part of the cores."""
    if args.scheduler is not None:
        return {}
    jobs = resolve_n_jobs(args.jobs)
    thread_count = None if jobs == 1 else str(max(1, count_usable_cores() // jobs))
    return {name: os.environ.get(name, thread_count) for name in THREAD_VARIABLES}


def _check_program_files(
    args: Namespace, command: CommandTemplate, space: Space, print_lines: Printer
) -> ProgramManifest:
    """Raise if the study has scores from another version of the program's files."""
    choices = [x for gene in space for x in getattr(gene, "values", ()) if isinstance(x, str)]
    excluded = [args.out / name for name in _STUDY_FILES]
    excluded += filter(None, [args.space, args.template])  # `minimize` checks these two
    files = find_program_files([*command.arguments, *choices], command.template, excluded)
    records = read_run(args.out) if has_run(args.out) else RunRecords("search", {})
    has_scores = any(trial["state"] != "failed" for trial in records.select_records("trial"))
    manifest = ProgramManifest(args.out, files, has_scores)
    if manifest.edited_files:
        change = f"{format_list(manifest.edited_files, 5)} changed since the earlier trials"
        # A program is normally edited to take a new parameter.
        if not args.allow_edits and set(space.names) <= set(records.settings["space"]):
            raise EvofitError(f"{change} in {args.out}. {_EDIT_REMEDY}")
        print_lines(f"{change}. Their scores are kept.")
    return manifest


def _stop_if_edited(search: Search, trial: Trial) -> None:
    if files := trial.extras.get(EDITED_FILES_KEY):
        raise EvofitError(
            f"{format_list(files, 5)} changed during trial {trial.number}. {_EDIT_REMEDY}"
        )


def _print_trial(
    print_lines: Printer, run_directory: Path, printed: set[Any], search: Search, trial: Trial
) -> None:
    """Print one line per trial. Each kind of error, and each source of a score, is shown once."""
    directory = get_trial_directory(run_directory, trial.number)
    if trial.state == "failed":
        outcome = f"failed, in {directory}. {trial.error}"
    elif trial.state == "pruned":
        step = trial.steps[-1] if trial.steps else len(trial.reports)
        outcome = f"pruned at step {step:g}, with {_format_scores(trial.value)}"
    else:
        is_best = trial is search.best_trial and np.size(trial.value) == 1
        outcome = f"{_format_scores(trial.value)}{', the best so far' if is_best else ''}"
    print_lines(f"Trial {trial.number} ({_format_params(trial.params)}): {outcome}")
    line = trial.extras.get("score_line", "")
    if (
        key := trial.error.partition(":")[0] if trial.error else (find_score_label(line),)
    ) not in printed:
        printed.add(key)
        # A trial that was killed has no traceback, but its logs say how far it got.
        if trial.error and (last_lines := trial.traceback or read_log_tails(directory)):
            print_lines(last_lines)
        elif line and len(printed) <= _MAX_PRINTED_SOURCES:
            print_lines(f"  The score is the last number in: {line}")


def _report_result(result: Result, directory: Path, print_lines: Printer) -> None:
    from evofit.report import write_report

    write_report(directory, directory / REPORT_FILENAME)
    print_lines("", f"Stopped after {len(result.history)} trials: {result.stopped}.")
    if result.best_trial is not None and np.size(result.best_trial.value) > 1:
        numbers = set(result.pareto_front["number"])
        best = [trial for trial in result.history if trial.number in numbers]
    else:
        result.best_value  # noqa: B018  raises if no trial is complete
        best = [trial for trial in result.history if trial is result.best_trial]
    for trial in best:
        trial_directory = get_trial_directory(directory, trial.number)
        scores, params = _format_scores(trial.value), _format_params(trial.params)
        print_lines(f"Best: {scores} with {params}, in {trial_directory}")
    print_lines(f"Wrote {directory / REPORT_FILENAME}.")
    _warn_about_scores([trial for trial in result.history if trial.state == "complete"], best[0])


def _warn_about_scores(trials: list[Trial], best: Trial) -> None:
    labels = [find_score_label(trial.extras.get("score_line", "")) for trial in (best, *trials)]
    label, count = Counter(labels[1:]).most_common(1)[0]
    if label != labels[0] and count > len(trials) / 2:
        warnings.warn(
            f"The best score is the last number in {best.extras.get('score_line')!r}, but in most "
            f"trials it follows {label!r}. If that is not the score, give --pattern.",
            stacklevel=1,
        )
    if len(trials) > 2 and len({trial.value for trial in trials}) == 1:
        warnings.warn(
            "Every trial had the same score. Check that the program uses its parameters, and that "
            "the right number is read; --pattern chooses another.",
            stacklevel=1,
        )


def _format_scores(value: Any) -> str:
    return ", ".join(f"{score:.6g}" for score in np.ravel(value))


def _format_params(params: Params) -> str:
    return ", ".join(
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in params.items()
    )
