"""A prediction and its simulation side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from rfjax.empirical.simulation import Simulation
from rfjax.numerics.arrays import Array
from rfjax.theory.predict import Prediction

if TYPE_CHECKING:
    import pandas as pd


def compare(theory: Prediction, runs: Simulation | None, **names: object) -> "pd.DataFrame":
    """One row a point: `names`, the prediction, and each simulated mean with its standard error."""
    table = theory.to_pandas()
    for place, (name, value) in enumerate(names.items()):
        if name not in table:
            table.insert(place, name, value)
    if runs is not None:
        mean, sem = runs.mean().to_pandas(), runs.sem().to_pandas()
        for field in runs.measurements():
            if field in table:
                table[f"simulated_{field}"] = mean[field]
            if field in table and field != "status":
                table[f"simulated_{field}_sem"] = sem[field]
    return table


def with_columns(
    table: "pd.DataFrame", columns: Mapping[str, Array], shape: tuple[int, ...]
) -> "pd.DataFrame":
    """`table` with `columns`, which broadcast to the batch `shape`, in front of its fields."""
    table = table.drop(columns=list(columns), errors="ignore")
    for name, values in columns.items():
        table.insert(list(table).index("test_error"), name, np.broadcast_to(values, shape).ravel())
    return table


def deviations(table: "pd.DataFrame", field: str) -> "pd.Series":
    """Simulation minus theory, in standard errors, where both are finite and the trials differ."""
    sem = table[f"simulated_{field}_sem"]
    difference = table[f"simulated_{field}"] - table[field]
    usable = (sem > 1e-9) & (difference.abs() < np.inf)
    return (difference / sem)[usable]


def show(table: "pd.DataFrame", columns: list[str], field: str) -> str:
    """Some `columns` as text, then `field` as predicted and as simulated, and any bad status."""
    headings = {name: name for name in [*columns, field]}
    headings |= {f"simulated_{field}": "simulated", f"simulated_{field}_sem": "std_error"}
    headings |= {name: name for name in table if "status" in name and (table[name] != "OK").any()}
    shown = table[[name for name in headings if name in table]].rename(columns=headings)
    return shown.to_string(index=False, max_rows=100, min_rows=20, float_format="{:.5g}".format)
