"""`hemibit generate`."""

import math
import unicodedata
from typing import Annotated

import typer

from hemibit._text import printable
from hemibit.compare import sources
from hemibit.console import models, options
from hemibit.console.options import as_dtype, parse_one
from hemibit.console.output import figure, note, print_json, write
from hemibit.console.progress import progress_lines
from hemibit.integrations.transformers.hub import Location
from hemibit.measure.machine import select_device


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder, original or converted.")
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to answer or to continue.")],
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Quantize an original model as it loads: a recipe, or a plan's file."
        ),
    ] = None,
    prune: models.Prune = False,
    skip: models.Skip = None,
    only: models.Only = None,
    revision: models.Revision = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Stop after so many tokens.")] = 128,
    temperature: Annotated[
        float, typer.Option(metavar="T", min=0, help="Above 0, sample instead of taking the likeliest token.")
    ] = 0,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63, help="Makes sampling repeatable.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Do not put the prompt in the model's chat template.")
    ] = False,
    device: options.Device = None,
    dtype: models.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Stream text from an original or converted language model, and report its speed."""
    if not math.isfinite(temperature):
        raise typer.BadParameter(f"expected a finite number, got {temperature}", param_hint="--temperature")
    chosen = None if recipe is None else options.parse_recipe("--recipe", recipe)
    (chosen,) = models.with_pruning([chosen], prune)
    patterns = models.patterns_of(skip, only, converts=chosen is not None)
    precision = None if dtype is None else parse_one("--dtype", dtype, as_dtype)
    target = select_device(device)
    models.prepare_transformers(model)
    from hemibit.integrations.transformers.generation import generate

    progress_lines()(f"loading {model}")
    source = sources.from_checkpoint(Location(model, revision), precision, target, chosen, patterns)
    show = (lambda _: None) if as_json else _show
    result = generate(
        source.make(), source.tokenizer, prompt, max_new_tokens, temperature, seed, not raw, show
    )
    if as_json:
        print_json({"model": model, "device": str(target), **vars(result)})
        return
    write("")
    rate = "" if result.tokens_per_s is None else f", then {figure(result.tokens_per_s)} tokens/s"
    note(
        f"{result.new_tokens} tokens from {result.recipes} weights on {target}: "
        f"the first after {figure(result.first_token_s)} s{rate}"
    )


def _show(piece: str) -> None:
    # Only control characters are escaped. Joiners and wide spaces are part of the text.
    write("".join(printable(c) if _is_control(c) else c for c in piece), end="")


def _is_control(character: str) -> bool:
    return unicodedata.category(character) == "Cc" and character not in "\n\t"
