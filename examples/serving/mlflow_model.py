"""An exported model as an MLflow model, which is stored as this code and holds no pickle.

python examples/serving/mlflow_model.py run/model.onnx mlflow-model
"""

import sys
from pathlib import Path

import mlflow
import pandas as pd
from scorer import Scorer


class ExportedModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.score = Scorer(context.artifacts["onnx"])

    def predict(self, context, model_input: pd.DataFrame, params=None):
        rows = model_input.astype(object).where(model_input.notna(), None).to_dict("records")
        return pd.DataFrame(self.score(rows), model_input.index)


def save_model(onnx_file, output_directory):
    """To log it to a run or a registry, give `mlflow.pyfunc.log_model` the same options."""
    mlflow.pyfunc.save_model(
        output_directory,
        python_model=__file__,
        code_paths=[str(Path(__file__).with_name("scorer.py"))],
        artifacts={"onnx": str(onnx_file)},
        pip_requirements=["onnxruntime", "pandas"],
    )


mlflow.models.set_model(ExportedModel())

if __name__ == "__main__":
    save_model(*sys.argv[1:])
