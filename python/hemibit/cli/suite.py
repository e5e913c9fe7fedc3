"""What every benchmark suite does before and after its own work."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import typer

from hemibit._atomic import is_stream
from hemibit.console.csv_file import write_csv
from hemibit.console.output import note, print_json, print_text
from hemibit.console.paths import check_outputs, printing_beside
from hemibit.measure.machine import Environment, select_device


@dataclass(frozen=True)
class Suite:
    name: str
    device: torch.device
    as_json: bool
    outfile: Path | None

    @classmethod
    def start(
        cls, name: str, device: str | None, as_json: bool, outfile: Path | None, profile: bool
    ) -> "Suite":
        """Checks the shared options."""
        if profile and outfile is not None:
            raise typer.BadParameter("it times nothing, so it cannot fill --outfile", param_hint="--profile")
        suite = cls(name, select_device(device), as_json, outfile)
        if profile:
            suite.require_gpu("--profile")
        check_outputs(outfile)
        return suite

    def require_gpu(self, flag: str) -> None:
        if self.device.type != "cuda":
            raise typer.BadParameter("it needs a GPU, and the device is the CPU", param_hint=flag)

    def report(self, rows: Sequence[Any], print_tables: Callable[[Sequence[Any]], None]) -> None:
        """Prints and saves the rows, which are flat dataclasses."""
        self.report_records([asdict(row) for row in rows], lambda: print_tables(rows))

    def report_records(
        self, records: Sequence[dict[str, Any]], print_tables: Callable[[], None], **json_extras: object
    ) -> None:
        """The same for records whose keys may differ. The CSV has the columns of them all."""
        environment = Environment.of(self.device)
        try:
            with printing_beside(self.outfile):
                if self.as_json:
                    print_json(
                        {"suite": self.name, "environment": environment, "rows": records, **json_extras}
                    )
                else:
                    print_text(str(environment))
                    print_tables()
        finally:  # the file is wanted even if stdout has been closed
            if self.outfile is not None:
                _save(self.outfile, records, environment)

    def save_so_far(self, rows: Sequence[Any]) -> None:
        """Keeps a long run's rows in case it is cut short. A stream gets them once, at the end."""
        if self.outfile is not None and not is_stream(self.outfile):
            _save(self.outfile, [asdict(row) for row in rows], Environment.of(self.device))

    def report_profiled(self, case: str) -> None:
        environment = Environment.of(self.device)
        if self.as_json:
            print_json({"suite": self.name, "environment": environment, "profiled": case})
        else:
            print_text(str(environment))
            print_text(f"Launched once for the profiler: {case}")


def _save(path: Path, records: Sequence[dict[str, Any]], environment: Environment) -> None:
    blank = {key: None for record in records for key in record}
    write_csv(path, [blank | record | asdict(environment) for record in records])


def fail_if_wrong(rows: Sequence[Any]) -> None:
    """Ends with status 1 unless every row is `correct`."""
    if wrong := sum(not row.correct for row in rows):
        note(f"hemibit: {wrong} of {len(rows)} results were wrong")
        raise typer.Exit(1)
