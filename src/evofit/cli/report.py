"""`evofit report`."""

from argparse import Namespace

from evofit.report import write_report
from evofit.utils.errors import EvofitError


def run_command(args: Namespace) -> None:
    path = args.out or args.directory / "report.html"
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise EvofitError(f"--out would overwrite {path}, which is no report. Choose another name.")
    write_report(args.directory, path)
    print(f"Wrote {path}.")
