"""The files that a command writes."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_FORMATS = (".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg")


class Outputs:
    """Where a table and a plot go. Both paths are tried at once, before any long run."""

    def __init__(self, csv: Path | None, plot: Path | None) -> None:
        self.csv, self.plot = csv and csv.expanduser(), plot and plot.expanduser()
        if plot and plot.suffix.lower() not in _FORMATS:
            raise ValueError(f"--plot must end in one of {', '.join(_FORMATS)}; got {str(plot)!r}")
        if self.plot and self.csv and self.plot.resolve() == self.csv.resolve():
            raise ValueError(f"--csv and --plot must be different files, got {str(plot)!r} twice")
        for flag, path in (("--csv", self.csv), ("--plot", self.plot)):
            if path and str(path) != "-":
                _try_writing(flag, path)

    def save_table(self, table: "pd.DataFrame", text: str) -> None:
        """Save `table` and print `text`, unless the table itself goes to the standard output."""
        if str(self.csv) == "-":
            table.to_csv(sys.stdout, index=False)
            return
        if self.csv:  # first, so that a closed pipe cannot lose it
            table.to_csv(self.csv, index=False)
        print(text, flush=True)
        if self.csv:
            print(f"Saved {self.csv}", file=sys.stderr)

    def save_figure(self, figure: "Figure") -> None:
        if self.plot:
            figure.savefig(self.plot, dpi=150)
            print(f"Saved {self.plot}", file=sys.stderr)


def _try_writing(flag: str, path: Path) -> None:
    """Refuse a path that cannot be written, and leave what is there as it was."""
    existed = os.path.lexists(path)
    try:
        if not path.is_fifo():  # whose reader would take the trial for the end
            path.open("a").close()
    except OSError as error:
        raise ValueError(f"{flag} cannot write to {path}: {error.strerror}") from None
    if not existed:
        path.unlink()
