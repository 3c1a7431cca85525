"""An exported model behind FastAPI.

MODEL=run/model.onnx uvicorn app:app --app-dir examples/serving
"""

import os
from typing import Any

from fastapi import FastAPI, HTTPException
from scorer import Scorer

app = FastAPI()
score = Scorer(os.environ["MODEL"])


@app.post("/predict")
def predict_rows(rows: list[dict[str, Any]]):
    try:
        return score(rows)
    except ValueError as error:
        raise HTTPException(422, str(error)) from error
