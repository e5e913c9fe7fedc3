"""Turns a suite into a command: it parses the options, runs or profiles the cases, and reports the rows."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Generic, TypeAlias, TypeVar, cast

import torch
import typer

from hemibit._atomic import is_stream
from hemibit._text import Progress
from hemibit.console import options
from hemibit.console.csv_file import write_csv
from hemibit.console.options import Item, parse_list, parse_one
from hemibit.console.output import note, print_json, print_text
from hemibit.console.paths import check_outputs, printing_beside
from hemibit.console.progress import progress_steps
from hemibit.measure.machine import Environment, select_device

Row = TypeVar("Row")
Rows: TypeAlias = Generator[Row, None, None]

_Outfile = Annotated[
    Path | None, typer.Option(metavar="FILE", parser=options.as_path, help="Also write the rows as CSV.")
]
_PROFILE_HELP: Final = (
    "Instead of timing, launch the first case once, cold, between cudaProfilerStart and Stop."
)


@dataclass(frozen=True)
class _Option:
    """Stands in a suite's class body, as a dataclass's field does. An instance holds the parsed value."""

    parse: Callable[[str, str], object] | None
    """From the flag and its text. None for a switch."""
    metavar: str | None
    help: str
    default: str | None = None
    cpu_default: str | None = None
    absent: object = None
    """The value if there is neither text nor a default."""

    def value(self, name: str, given: str | bool | None, device: torch.device) -> object:
        if self.parse is None:
            return bool(given)
        if given is None:
            given = (self.cpu_default if device.type == "cpu" else None) or self.default
        return self.absent if given is None else self.parse(f"--{name.replace('_', '-')}", str(given))

    def annotation(self, name: str) -> object:
        # FBGEMM's and torchao's scripts spell some options with _ and some with -.
        flags = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        default = (
            f"{self.default} on a GPU, {self.cpu_default} on a CPU" if self.cpu_default else self.default
        )
        text = f"{self.help} Default: {default}.".strip() if default else self.help
        kind = bool if self.parse is None else str | None
        return Annotated[kind, typer.Option(*flags, metavar=self.metavar, help=text)]


def many(
    parse: Callable[[str], Item],
    default: str | None,
    help: str = "",
    *,
    cpu: str | None = None,
    metavar: str = "A,B",
) -> list[Item]:
    """A comma-separated option. Without a default it is empty unless it is given."""
    return cast(list[Item], _Option(partial(parse_list, parse=parse), metavar, help, default, cpu, absent=()))


def one(
    parse: Callable[[str], Item], default: str, help: str, *, cpu: str | None = None, metavar: str = "N"
) -> Item:
    return cast(Item, _Option(partial(parse_one, parse=parse), metavar, help, default, cpu))


def optional(parse: Callable[[str], Item], help: str, *, metavar: str = "N") -> Item | None:
    return cast(Item, _Option(partial(parse_one, parse=parse), metavar, help))


def switch(help: str) -> bool:
    return cast(bool, _Option(None, None, help))


class Suite(ABC, Generic[Row]):
    """A subclass declares its options with the functions above, and its docstring is its help.

    Its rows are flat dataclasses. One whose `correct` is False makes the command end with status 1.
    """

    example: ClassVar[str]
    """The options of the example in its help."""

    def __init__(self, device: torch.device, progress: Progress = lambda _: None, **values: object) -> None:
        """`values` are parsed options, and the others take their defaults."""
        self.device, self.progress = device, progress
        defaults = {name: option.value(name, None, device) for name, option in _options(type(self)).items()}
        vars(self).update(defaults | values)
        self.check()

    def check(self) -> None:
        """Refuses options that do not go together."""

    @abstractmethod
    def run(self) -> Rows[Row]:
        """Checks and times every case."""

    def profile(self) -> str:
        """Launches the case of each option's first value, and describes it. Overriding adds --profile."""
        raise NotImplementedError

    @abstractmethod
    def print(self, rows: Sequence[Row]) -> None: ...

    def record(self, row: Any) -> dict[str, Any]:
        """A row as the JSON and the CSV hold it."""
        return asdict(row)

    def summary(self, rows: Sequence[Row]) -> Sequence[object] | None:
        """Figures over all rows, for the JSON."""
        return None

    def worth_saving(self, rows: Sequence[Row]) -> bool:
        """Whether to write these first rows to --outfile now, in case the run is cut short."""
        return False

    def require_gpu(self, flag: str) -> None:
        if self.device.type != "cuda":
            raise typer.BadParameter("it needs a GPU, and the device is the CPU", param_hint=flag)


def add_suite(app: typer.Typer, kind: type[Suite[Any]]) -> None:
    """Adds the command, which has the class's name in lower case."""
    name, own = kind.__name__.lower(), _options(kind)
    annotations = {key: option.annotation(key) for key, option in own.items()}
    annotations |= {"device": options.Device, "as_json": options.Json, "outfile": _Outfile}
    if kind.profile is not Suite.profile:
        annotations["profile"] = _Option(None, None, _PROFILE_HELP).annotation("profile")

    def command(
        device: str | None, as_json: bool, outfile: Path | None, profile: bool = False, **given: Any
    ) -> None:
        if profile and outfile is not None:
            raise typer.BadParameter("it times nothing, so it cannot fill --outfile", param_hint="--profile")
        check_outputs(outfile)
        target = select_device(device)
        values: dict[str, Any] = {key: own[key].value(key, given[key], target) for key in own}
        suite = kind(target, **values)
        if profile:
            _profile(name, suite, as_json)
        else:
            _run(name, suite, as_json, outfile)

    # Typer reads a command's options from its signature.
    command.__annotations__ = annotations
    vars(command)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for key, annotation in annotations.items()
        ]
    )
    app.command(name, help=kind.__doc__, epilog=f"Example: hemibit bench {name} {kind.example}")(command)


def _options(kind: type[Suite[Any]]) -> dict[str, _Option]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return {name: member for name, member in members if isinstance(member, _Option)}


def _profile(name: str, suite: Suite[Any], as_json: bool) -> None:
    suite.require_gpu("--profile")
    case, environment = suite.profile(), Environment.of(suite.device)
    if as_json:
        print_json({"suite": name, "environment": environment, "profiled": case})
    else:
        print_text(str(environment))
        print_text(f"Launched once for the profiler: {case}")


def _run(name: str, suite: Suite[Any], as_json: bool, outfile: Path | None) -> None:
    rows: list[Any] = []
    with progress_steps() as suite.progress, closing(suite.run()) as results:
        for row in results:
            rows.append(row)
            if outfile is not None and suite.worth_saving(rows) and not is_stream(outfile):
                _save(outfile, suite, rows)
    try:
        with printing_beside(outfile):
            _print(name, suite, rows, as_json)
    finally:  # the file is wanted even if stdout has been closed
        if outfile is not None:
            _save(outfile, suite, rows)
    verdicts = [row.correct for row in rows if getattr(row, "correct", None) is not None]
    if not all(verdicts):
        note(f"hemibit: {verdicts.count(False)} of {len(verdicts)} results were wrong")
        raise typer.Exit(1)


def _print(name: str, suite: Suite[Row], rows: Sequence[Row], as_json: bool) -> None:
    environment = Environment.of(suite.device)
    if as_json:
        document = {"suite": name, "environment": environment, "rows": list(map(suite.record, rows))}
        summary = suite.summary(rows)
        print_json(document if summary is None else document | {"summary": summary})
    else:
        print_text(str(environment))
        suite.print(rows)


def _save(path: Path, suite: Suite[Row], rows: Sequence[Row]) -> None:
    """Records may differ in their keys, and the CSV has the columns of them all."""
    records, environment = list(map(suite.record, rows)), asdict(Environment.of(suite.device))
    blank = {key: None for record in records for key in record}
    write_csv(path, [blank | record | environment for record in records])
