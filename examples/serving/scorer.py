"""Score JSON rows with an exported model. It needs only onnxruntime and NumPy."""

import json
import os
from datetime import UTC, datetime

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it must be set before the import
import onnxruntime


def parse_number(value):
    return np.nan if value is None else float(value)


def parse_date(value):
    """Return seconds since 1970. A time with no offset counts as UTC."""
    if value is None:
        return np.nan
    timestamp = datetime.fromisoformat(str(value))
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def parse_category(value):
    return "" if value is None else str(value)


def parse_integer(value):
    """Return the digits of an integer that is too long for a double."""
    return "" if value is None else str(int(value))


PARSERS = {
    "integer": (parse_integer, object),
    "number": (parse_number, float),
    "date": (parse_date, float),
    "category": (parse_category, object),
}


class Scorer:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a server gains more from concurrent requests
        self.session = onnxruntime.InferenceSession(path, options)
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.types = json.loads(self.session.get_modelmeta().custom_metadata_map["columns"])

    def __call__(self, rows):
        """Map a list of dicts to a list of dicts. An invalid row raises ValueError."""
        if not rows:
            return []
        outputs = self.session.run(None, {name: self.make_input(name, rows) for name in self.types})
        by_row = zip(*(values.tolist() for values in outputs), strict=True)
        return [dict(zip(self.outputs, values, strict=True)) for values in by_row]

    def make_input(self, name, rows):
        if not all(name in row for row in rows):
            raise ValueError(f"A row lacks {name!r}. Send null for a missing value.")
        parse, dtype = PARSERS[self.types[name]]
        try:
            return np.array([parse(row[name]) for row in rows], dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name!r} takes a {self.types[name]}: {error}") from error
