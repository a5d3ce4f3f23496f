"""The rows of `epochs.csv`, from steps that arrive a few at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.model.tables import FLOAT, INT, STEP_COLUMNS, epoch_table, table

EPOCH_COLUMNS = {
    str(name): INT if kind == INT else FLOAT for name, kind in epoch_table(table(STEP_COLUMNS)).dtypes.items()
}
# All that `epoch_table` reads besides the stage. An epoch may have a million steps, so nothing else is kept.
_KEPT = [
    *("fit", "rank", "epoch", "data_ms", "host_ms", "compute_ms", "other_ms"),
    *("batch_size", "gpu_util_pct", "trainable_pct", "mem_used_mib"),
]
_EPOCH = _KEPT.index("epoch")
_STAGES = pd.Index(["valid", "train"])
_NO_EPOCHS = table(EPOCH_COLUMNS)


class OpenEpoch:
    """The steps of one fit on one rank whose epoch has not ended."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray[Any, Any]] = []

    def ended_by(self, steps: pd.DataFrame, *, last: bool) -> pd.DataFrame:
        """Take further steps, and return the epochs that are now complete."""
        if len(steps):
            columns = [steps[name].to_numpy(float, na_value=np.nan) for name in _KEPT]
            self._blocks.append(np.column_stack([*columns, steps["stage"] == "train"]))
        if not self._blocks:
            return _NO_EPOCHS
        current = self._blocks[-1][-1, _EPOCH]
        if not last and self._blocks[0][0, _EPOCH] == current:
            return _NO_EPOCHS
        rows = np.concatenate(self._blocks)
        still_open = (rows[:, _EPOCH] == current) & (not last)
        self._blocks = [] if last else [rows[still_open]]
        ended = pd.DataFrame(rows[~still_open], columns=[*_KEPT, "train"])
        return epoch_table(ended.assign(stage=pd.Categorical.from_codes(ended["train"].astype(int), _STAGES)))
