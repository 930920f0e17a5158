import json
import math

import numpy as np
import torch

from transmorph.io.json_text import format_json


def test_format_json_writes_null_for_non_finite_numbers():
    text = format_json({"after": {"tre_mm": math.nan}, "values": [0.1, -math.inf], "name": "NaN"})
    assert json.loads(text) == {"after": {"tre_mm": None}, "values": [0.1, None], "name": "NaN"}


def test_format_json_converts_array_scalars():
    record = {"count": np.int64(3), "scores": torch.tensor([0.5, torch.nan]), "is_kept": np.True_}
    assert json.loads(format_json(record)) == {"count": 3, "scores": [0.5, None], "is_kept": True}
