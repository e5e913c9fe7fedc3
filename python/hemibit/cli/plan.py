"""`hemibit plan`."""

import math
import re
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Final

import typer

from hemibit._atomic import is_stream
from hemibit._text import MAX_BYTES, format_bytes, read_text, size_change, without_numbers
from hemibit.compare import sources
from hemibit.console import models, options
from hemibit.console.options import as_bytes, as_count, as_dtype, parse_list, parse_one
from hemibit.console.output import Column, figure, print_json, print_table, print_text, ratio
from hemibit.console.paths import check_outputs, printing_beside
from hemibit.console.progress import progress_lines, progress_steps
from hemibit.integrations.transformers.calibration_text import batches_of
from hemibit.integrations.transformers.hub import Location
from hemibit.measure.machine import select_device
from hemibit.planning.plan import Goal, Outcome, Plan
from hemibit.planning.planner import DEFAULT_RECIPES, check_budget, plan
from hemibit.quantize.choice import choose
from hemibit.quantize.convert import model_bytes
from hemibit.recipes import as_recipe
from hemibit.roofline.devices import device_files, find_device

DEFAULT_FILE: Final = Path("plan.json")


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    tokens: Annotated[
        str, typer.Option(metavar="M", help="Tokens a call to be fast at: the batch size in decoding.")
    ] = "1",
    max_kl: Annotated[
        float | None,
        typer.Option(metavar="NATS", help="The most KL divergence from the original, such as 0.02."),
    ] = None,
    max_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most for all parameters, such as 6.5GiB. Alone, it gives the lowest KL that fits.",
        ),
    ] = None,
    recipes: Annotated[str, typer.Option(metavar="A,B", help="The recipes to choose from.")] = ",".join(
        DEFAULT_RECIPES
    ),
    calibrate: models.Calibrate = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Let fp8-sparse drop the two smaller of every four weights.")
    ] = False,
    skip: models.Skip = None,
    only: models.Only = None,
    revision: models.Revision = None,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            parser=options.as_path,
            help=f"Measure the KL on this text, of at most {MAX_BYTES >> 20} MiB.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The card to plan for, as in hemibit roofline; or cpu or cuda:N, to run the planning there. "
            "Default: this GPU, or else h100-sxm.",
        ),
    ] = None,
    dtype: models.Dtype = None,
    outfile: Annotated[
        Path | None,
        typer.Option(
            "--outfile",
            "--out",
            "-o",
            metavar="FILE",
            parser=options.as_path,
            help=f"Default: {DEFAULT_FILE}, or none with --json.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Choose a recipe for each layer of a language model, within a budget of KL or bytes."""
    if max_kl is None and max_bytes is None:
        raise typer.BadParameter("a plan needs a budget: --max-kl, --max-bytes or both")
    size = None if max_bytes is None else parse_one("--max-bytes", max_bytes, as_bytes)
    check_budget(max_kl, size)
    count = parse_one("--tokens", tokens, as_count)
    recipe_list = parse_list("--recipes", recipes, lambda name: as_recipe(name, prune))
    precision = None if dtype is None else parse_one("--dtype", dtype, as_dtype)
    host = select_device(device if re.fullmatch(r"cpu|cuda(:[0-9]+)?", device or "", re.IGNORECASE) else None)
    card = find_device(None if str(device).lower() == "cpu" else device)
    content = None if text is None else read_text(text)
    documents = models.calibration_documents(calibrate)
    if outfile is None and not as_json:
        outfile = DEFAULT_FILE
        if outfile.exists():
            raise FileExistsError(f"{outfile} exists already; pass --outfile {outfile} to replace it")
    if outfile is not None and outfile.suffix.lower() != ".json" and not is_stream(outfile):
        raise typer.BadParameter("a plan's name must end in .json", param_hint="--outfile")
    check_outputs(
        outfile,
        inputs=chain(
            filter(None, [text, models.calibration_file(calibrate)]),
            device_files(device),
            models.files_of(model, revision),
        ),
    )
    models.prepare_transformers(model)

    progress_lines()(f"loading {model}")
    source = sources.from_pretrained(Location(model, revision), precision, host)
    loaded = source.make()
    allowed, _ = choose(loaded, DEFAULT_RECIPES[0], patterns=models.patterns_of(skip, only))
    with progress_steps() as progress:
        result = plan(
            loaded,
            source.tokenizer,
            tokens=count,
            max_kl=max_kl,
            max_bytes=size,
            text=content,
            recipes=recipe_list,
            device=card,
            filter_fn=lambda _, name: name in allowed,
            calibration=None if calibrate is None else batches_of(loaded, source.tokenizer, documents),
            progress=progress,
        )
    if outfile is not None:
        result.save(outfile)
    with printing_beside(outfile):
        if as_json:
            print_json(result.document())
        else:
            _print(result, model_bytes(loaded))
            too = "" if calibrate is None else ", with the same --calibrate"
            print_text(f"Wrote {outfile}. To apply it, pass it to hemibit convert as --recipe{too}.")


def _print(result: Plan, original_bytes: int) -> None:
    goal, outcome = result.goal, result.outcome
    assert goal is not None
    assert outcome is not None
    print_text(f"The whole model: {size_change(original_bytes, outcome.bytes)}")
    print_text(f"{goal.model} in {goal.dtype}, for {goal.device} at M = {goal.tokens}")
    print_table(
        f"KL measured on {goal.text_tokens} tokens of text, and the predicted speed of the planned layers",
        _outcome_columns(goal),
        [("the plan", outcome), *result.singles.items()],
    )
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for name, recipe in result.layers.items():
        kinds[without_numbers(name)][recipe] += 1
    columns: list[Column[str]] = [
        Column("layers", str, words=True),
        Column(
            "recipes",
            lambda kind: ", ".join(f"{n} {name}" for name, n in kinds[kind].most_common()),
            words=True,
        ),
    ]
    print_table("The plan", columns, kinds)
    print_text()
    if not result:
        print_text("The plan converts no layer, as nothing better was found within this budget.")
    if outcome.hardware_bound:
        print_text(
            "The speeds are a hardware bound: hemibit has no tuned kernel for this card or for a recipe."
        )


def _outcome_columns(goal: Goal) -> list[Column[tuple[str, Outcome]]]:
    def within(outcome: Outcome) -> bool:
        fits = outcome.bytes <= (goal.max_bytes or math.inf)
        return fits and (outcome.kl_ceiling or outcome.kl) <= (goal.max_kl or math.inf)

    return [
        Column("recipe", lambda row: row[0], words=True),
        Column("size", lambda row: format_bytes(row[1].bytes)),
        Column("KL (nats)", lambda row: figure(row[1].kl)),
        Column("with margin", lambda row: figure(row[1].kl_ceiling)),
        Column("time, us", lambda row: figure(row[1].seconds * 1e6)),
        Column("over bf16", lambda row: ratio(row[1].speedup)),
        Column("within budget", lambda row: "yes" if within(row[1]) else "no"),
    ]
