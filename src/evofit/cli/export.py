"""`evofit export`."""

from argparse import Namespace

from evofit.cli.common import check_output_path, get_model_path, load_model
from evofit.utils.errors import EvofitError


def run_command(args: Namespace) -> None:
    model_path = get_model_path(args)
    path = args.out or model_path.with_suffix(".onnx")
    check_output_path(path, [model_path])
    if path.is_file() and path.suffix.lower() != ".onnx":
        raise EvofitError(f"--out would overwrite {path}, which is no ONNX file. Name another.")
    model = load_model(args)
    if args.interval is None:
        export = model._build_export()
    elif hasattr(model, "predict_interval") or hasattr(model, "named_estimators_"):
        export = model._build_export(args.interval)
    else:
        raise EvofitError(f"--interval requires a regressor; got {type(model).__name__}.")
    export.write(path)
    print(f"Wrote {path}.", export.describe_stored_values())
