"""The `evofit` command. Each subcommand is a module with `run_command`, imported only to run it."""

import io
import os
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from evofit.cli.parser import build_parser
from evofit.utils.errors import EvofitError


def main(argv: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the console's encoding may lack a character
            stream.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    args.start_time = time.monotonic()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            import_module(f"{__name__}.{args.command}").run_command(args)
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (EvofitError, OSError, MemoryError) as error:
        sys.exit(f"evofit: {_format_error(error, args)}")
    except KeyboardInterrupt:
        print("evofit: Interrupted.", file=sys.stderr)
        sys.exit(130)


def _format_error(error: Exception, args: Namespace) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    message = " ".join(str(error).splitlines()) or "Out of memory."
    if "skip_rows" in args:  # the subcommand reads a table, so these modules are loaded
        from evofit.io.records import LAYOUT_HINT
        from evofit.tables.frames import LayoutError

        if isinstance(error, LayoutError):
            return f"{message} {LAYOUT_HINT}"
    return message
