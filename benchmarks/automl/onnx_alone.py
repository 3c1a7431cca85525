"""Run one exported model with onnxruntime and NumPy alone, and print its figures as JSON.

python benchmarks/automl/onnx_alone.py MODEL.onnx ROWS.npz [--time]
"""

import json
import sys
import time

import numpy as np

TIMED_ROWS = 200


def measure_median_ms(function, rows):
    """Of CPU time. Every call gets another row, so that its paths are not already in the cache."""
    function(rows[-1])
    seconds = []
    for row in rows:
        start = time.process_time()
        function(row)
        seconds.append(time.process_time() - start)
    return 1000 * float(np.median(seconds))


def main(model, rows, timed=None):
    start = time.process_time()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    load_seconds = time.process_time() - start
    stored = np.load(rows)
    columns = {
        model_input.name: stored[f"column {model_input.name}"]
        for model_input in session.get_inputs()
    }
    columns = {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in columns.items()}
    expected = stored["expected"]

    def make_batches(size, rows):
        return [{k: x[i : i + size] for k, x in columns.items()} for i in range(0, rows, size)]

    if timed:
        one_row = measure_median_ms(lambda row: session.run(None, row), make_batches(1, TIMED_ROWS))
        print(json.dumps({"load s": load_seconds, "ONNX ms": one_row}))
        return
    predicted = np.concatenate([session.run(None, x)[-1] for x in make_batches(500, len(expected))])
    error = np.abs(predicted - expected).max() / expected.std(axis=0).max()
    print(json.dumps({"rows": len(expected), "error": float(error)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
