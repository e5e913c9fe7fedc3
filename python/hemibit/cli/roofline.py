"""`hemibit roofline`."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Final

import torch
import typer

from hemibit._atomic import is_stream, new_file
from hemibit.cli.roofline_tables import print_accuracy, print_survey
from hemibit.console import models, options
from hemibit.console.csv_file import write_csv
from hemibit.console.options import as_count, one_of, parse_list, parse_one
from hemibit.console.output import note, print_json
from hemibit.console.paths import check_outputs, printing_beside
from hemibit.console.progress import progress_steps
from hemibit.integrations.transformers.config import meta_model
from hemibit.integrations.transformers.hub import Location
from hemibit.measure import shapes
from hemibit.measure.figures import check_plot
from hemibit.measure.machine import gpu_obstacle, select_device
from hemibit.quantize.patterns import Patterns
from hemibit.roofline import calibrate, cases
from hemibit.roofline.cases import GENERATORS, Case
from hemibit.roofline.devices import Device, device_files, find_device
from hemibit.roofline.estimates import BF16, formulas, recipe_name
from hemibit.roofline.measure import FP8_GEMM, measure
from hemibit.roofline.plot import plot
from hemibit.roofline.survey import Survey

DEFAULT_RECIPES: Final = "fp8,fp6,fp6-a8"
MAX_CASES: Final = 4096
_MODEL_TOKENS: Final = (1, 16, 128, 2048)
_TRUTHS: Final = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="Take the shapes from this model: a Hugging Face name, a folder, or one of "
            f"{', '.join(shapes.SHAPES)}. Only its config is read.",
        ),
    ] = None,
    generator: Annotated[
        str | None,
        typer.Option(
            "--shape-gen-name",
            "--shape_gen_name",
            metavar="NAME",
            help=f"{', '.join(GENERATORS)} or custom. Default: pow2, or custom with --K and --N.",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option("--tokens", "--M", metavar="A,B", help="Tokens a call, in place of the shapes' own."),
    ] = None,
    inputs: Annotated[str | None, typer.Option("--K", metavar="A,B", help="Inputs of custom layers.")] = None,
    outputs: Annotated[
        str | None, typer.Option("--N", metavar="A,B", help="Outputs of custom layers.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option("--n-limit", "--n_limit", min=1, metavar="N", help="Keep the first shapes only."),
    ] = None,
    recipes: Annotated[
        str | None, typer.Option(metavar="A,B", help=f"To predict beside bf16. Default: {DEFAULT_RECIPES}.")
    ] = None,
    skip: models.Skip = None,
    only: models.Only = None,
    revision: models.Revision = None,
    float8_recipe: Annotated[
        str,
        typer.Option(
            "--float8-recipe-name",
            "--float8_recipe_name",
            metavar="NAME",
            help="torchao's name for fp8: rowwise.",
        ),
    ] = "rowwise",
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A card such as h200, a .toml file of figures, or cuda:N. "
            "Default: this GPU, or else h100-sxm.",
        ),
    ] = None,
    cost_model: Annotated[
        str,
        typer.Option("--model", metavar="NAME", help="The cost model: hemibit, or torchao for its formula."),
    ] = "hemibit",
    benchmarks: Annotated[
        str | None,
        typer.Option(
            "--do-benchmarks",
            "--do_benchmarks",
            metavar="BOOL",
            help="Measure too. Default: true if the device is a GPU of this machine.",
        ),
    ] = None,
    calibrating: Annotated[
        bool,
        typer.Option(
            "--calibrate",
            help="Measure this GPU's figures, write them as TOML, and check them on other shapes.",
        ),
    ] = False,
    outfile: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            parser=options.as_path,
            help="Write the rows as CSV; with --calibrate, --figures or --formulas, their text.",
        ),
    ] = None,
    plot_file: Annotated[
        Path | None,
        typer.Option(
            "--plot",
            metavar="FILE",
            parser=options.as_path,
            help="Draw the roofline and the speed-ups: PNG, SVG or PDF.",
        ),
    ] = None,
    show_figures: Annotated[
        bool, typer.Option("--figures", help="Print the device's figures as TOML.")
    ] = False,
    show_formulas: Annotated[
        bool, typer.Option("--formulas", help="Print the cost model's formulas.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Predict the GPU time of linear layers with each recipe. Needs no GPU."""
    torchao = parse_one("--model", cost_model, one_of(("hemibit", "torchao"))) == "torchao"
    parse_one("--float8-recipe-name", float8_recipe, one_of(("rowwise",)))
    if model is None and (skip or only or revision):
        raise typer.BadParameter("--skip, --only and --revision need a MODEL")
    if model is not None and model.lower() in shapes.SHAPES and not Path(model).is_dir():
        model = model.lower()
    model_files = () if model is None or model in shapes.SHAPES else models.files_of(model, revision)
    check_outputs(outfile, plot_file, inputs=chain(device_files(device), model_files))
    if show_formulas or show_figures:
        if calibrating or plot_file is not None:
            raise typer.BadParameter(
                "it cannot go with --figures or --formulas",
                param_hint="--calibrate" if calibrating else "--plot",
            )
        _describe(
            formulas(torchao=torchao) if show_formulas else None,
            find_device(device) if show_figures else None,
            outfile,
            as_json,
        )
        return
    if plot_file is not None:
        check_plot(plot_file)
    if calibrating:
        if torchao or any((model, generator, tokens, inputs, outputs, limit, recipes, benchmarks)):
            raise typer.BadParameter(
                "it has shapes, recipes and a model of its own", param_hint="--calibrate"
            )
        _calibrate(device, outfile, plot_file, as_json)
        return
    if torchao and recipes is not None:
        raise typer.BadParameter("torchao's model knows only fp8", param_hint="--recipes")

    names = (
        ["fp8"]
        if torchao
        else parse_list("--recipes", DEFAULT_RECIPES if recipes is None else recipes, recipe_name)
    )
    card = find_device(device)
    gpu = _gpu_to_measure(card, device, benchmarks)
    subject = None if model is None else _read_model(model, revision, models.patterns_of(skip, only))
    chosen = _cases(subject and subject.layers, generator, tokens, inputs, outputs)
    whole = subject if len(chosen[:limit]) == len(chosen) else None
    survey = Survey(card, chosen[:limit], [name for name in names if name != BF16], torchao, model=whole)
    records = survey.records()  # refuses any bad shape before the long work
    if gpu is not None:
        timed = list(dict.fromkeys((BF16, *names, "fp8", FP8_GEMM)))
        with progress_steps() as progress:
            survey = replace(survey, measured=measure([c.shape for c in survey.cases], timed, gpu, progress))
        records = survey.records()

    if outfile is not None:
        write_csv(outfile, [{"": index} | record for index, record in enumerate(records)])
    if plot_file is not None:
        plot(survey, plot_file)
    with printing_beside(outfile, plot_file):
        if as_json:
            header = {"device": _plain(card), "model": "torchao" if torchao else "hemibit"}
            print_json(header | {"rows": records, "accuracy": survey.accuracy()})
        else:
            print_survey(survey)


def _describe(formula_text: str | None, card: Device | None, outfile: Path | None, as_json: bool) -> None:
    text = "\n\n".join(map(str, filter(None, (formula_text, card))))
    if outfile is not None:
        with new_file(outfile) as draft:
            draft.write_text(f"{text}\n", encoding="utf-8")
    with printing_beside(outfile):
        if as_json:
            print_json({"formulas": formula_text, "device": card and _plain(card)})
        else:
            print(text)


def _plain(card: Device) -> dict[str, object]:
    return asdict(card) | {"figures": {key: figure._asdict() for key, figure in card.figures.items()}}


def _cases(
    layers: Sequence[Case] | None,
    generator: str | None,
    tokens: str | None,
    inputs: str | None,
    outputs: str | None,
) -> Sequence[Case]:
    flags = {"--tokens": tokens, "--K": inputs, "--N": outputs}
    ms, ks, ns = ([] if text is None else parse_list(flag, text, as_count) for flag, text in flags.items())
    name = (
        None
        if generator is None
        else parse_one("--shape-gen-name", generator, one_of((*GENERATORS, "custom")))
    )
    if layers is not None:
        if name or ks or ns:
            raise typer.BadParameter(
                "it gives the shapes, so it takes no generator, --K or --N", param_hint="MODEL"
            )
        weights, ms = layers, ms or list(_MODEL_TOKENS)
    elif name == "custom" or ks or ns:
        if name not in (None, "custom") or not (ms and ks and ns):
            raise typer.BadParameter("custom shapes need all of --M, --K and --N, and no other generator")
        _check_count(len(ms) * len(ks) * len(ns))
        return cases.grid(ms, ks, ns)
    else:
        weights = GENERATORS[name or "pow2"]
    _check_count(len(ms) * len({case.shape[1:] for case in weights}))
    return cases.with_tokens(weights, ms) if ms else weights


def _check_count(count: int) -> None:
    if count > MAX_CASES:
        raise typer.BadParameter(f"at most {MAX_CASES} shapes can be predicted at once, got {count}")


def _read_model(model: str, revision: str | None, patterns: Patterns) -> cases.Model:
    models.prepare_transformers(model)
    if model in shapes.SHAPES and revision is not None:
        raise typer.BadParameter(f"{model} is a shape, and only a model on the hub has revisions")
    config = shapes.shape_config(model) if model in shapes.SHAPES else Location(model, revision).config
    return cases.of_model(model, meta_model(config, dtype=torch.bfloat16), patterns)


def _gpu_to_measure(card: Device, device: str | None, benchmarks: str | None) -> torch.device | None:
    """The GPU to measure on, if any. By default it is used only if it is the card that is predicted."""
    wanted = (
        None if benchmarks is None else _TRUTHS[parse_one("--do-benchmarks", benchmarks, one_of(_TRUTHS))]
    )
    named = device if device is not None and re.fullmatch(r"cuda(:[0-9]+)?", device.lower()) else None
    if wanted is None:
        wanted = not gpu_obstacle(0) and (named is not None or torch.cuda.get_device_name(0) == card.name)
    return select_device(named or "cuda") if wanted else None


def _calibrate(device: str | None, outfile: Path | None, plot_file: Path | None, as_json: bool) -> None:
    if device is not None and not device.lower().startswith("cuda"):
        raise typer.BadParameter(
            "--calibrate measures a GPU of this machine, so give cuda:N", param_hint="--device"
        )
    gpu = select_device(device or "cuda")
    if outfile is None:
        outfile = Path("-".join(re.findall(r"[a-z0-9]+", torch.cuda.get_device_name(gpu).lower())) + ".toml")
        if outfile.exists():
            raise FileExistsError(f"{outfile} exists already; pass --outfile {outfile} to replace it")
    if outfile.suffix.lower() != ".toml" and not is_stream(outfile):
        raise typer.BadParameter("with --calibrate it must end in .toml", param_hint="--outfile")
    check_outputs(outfile, plot_file)
    with progress_steps() as progress:
        card, fitted_to = calibrate.calibrate(gpu, progress)
    card.save(outfile)
    note(f"Wrote {outfile}, for use as --device. Checking it on shapes that it has not seen.")
    held_out, recipes = calibrate.HELD_OUT_CASES, calibrate.HELD_OUT_RECIPES
    with progress_steps() as progress:
        measured = measure([case.shape for case in held_out], (BF16, *recipes), gpu, progress)
    survey = Survey(card, held_out, recipes, measured=measured)
    with printing_beside(outfile, plot_file):
        if as_json:
            timings = [
                shape._asdict() | {"recipe": recipe, "seconds": s} for (shape, recipe), s in fitted_to.items()
            ]
            header = {"device": _plain(card), "timings": timings}
            print_json(header | {"rows": survey.records(), "accuracy": survey.accuracy()})
        else:
            print(card)
            print_accuracy(survey)
    if plot_file is not None:
        plot(survey, plot_file)
