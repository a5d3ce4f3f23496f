"""What `--json` prints."""

from __future__ import annotations

import json
from typing import Any


def json_text(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=2, allow_nan=False)
