"""`evofit refit`."""

from argparse import Namespace

import pandas as pd
from sklearn.base import is_classifier

from evofit.cli.common import (
    check_run_directory,
    connect_scheduler,
    has_run,
    load_model,
    make_printer,
)
from evofit.cli.fit import report_model
from evofit.cli.inputs import pop_column, read_input
from evofit.cli.schema import join_schema_tables
from evofit.estimators.mixins import get_target_estimators, has_multiple_targets
from evofit.tables.columns import NumberColumn
from evofit.tables.targets import parse_target
from evofit.utils.errors import EvofitError


def run_command(args: Namespace) -> None:
    model, print_lines = load_model(args), make_printer(args)
    if not hasattr(model, "refit"):
        raise EvofitError(
            f"refit needs a model of `evofit fit`; {args.model} is a {type(model).__name__}."
        )
    if has_run(args.out):
        raise EvofitError(f"{args.out} already holds a run. Choose another --out.")
    check_run_directory(args.out, print_lines)
    if has_multiple_targets(model):
        if args.target:
            raise EvofitError(
                "With several targets, name their columns as at fit, and omit --target."
            )
        estimators = get_target_estimators(model)
    elif name := args.target or model.summary_.target_name:
        estimators = {name: model}
    else:
        raise EvofitError("Name the column of true values, with --target COLUMN.")
    table = read_input(args.file, args, [*getattr(model, "feature_names_in_", []), *estimators])
    print_lines(*table.notes, f"{len(table):,} rows.")
    columns = [
        parse_target(pop_column(table, name), table.options, is_classifier(estimator))[0].rename(
            name
        )
        for name, estimator in estimators.items()
    ]
    y = pd.concat(columns, axis=1) if len(columns) > 1 else columns[0]
    groups, weights = pop_column(table, args.groups) if args.groups else None, None
    if args.weights:
        weights = NumberColumn(args.weights).parse(pop_column(table, args.weights), table.options)
    table = join_schema_tables(model, table, args)
    with connect_scheduler(args.scheduler) as executor:
        model.set_params(executor=executor, verbose=int(not args.quiet))
        updated = model.refit(table, y, weights, groups, run_dir=args.out)
    report_model(updated, table, args.out, print_lines)
