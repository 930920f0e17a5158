"""Formatting of standard JSON, which has neither NaN nor infinity."""

import json
from typing import Any


def format_json(record: dict[str, Any]) -> str:
    """Format a record as indented JSON.

    Args:
        record: values that `json` can serialize, and NumPy or PyTorch scalars and arrays.

    Returns:
        The text, with null for every non-finite number and a final newline.
    """
    text = json.dumps(record, default=lambda array: array.tolist())
    return json.dumps(json.loads(text, parse_constant=lambda name: None), indent=2) + "\n"
