"""The `decode` suite: a whole model's tokens a second at batch 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hemibit._text import Step, format_bytes
from hemibit.bench import columns
from hemibit.bench.driver import Rows, Suite, one, optional
from hemibit.bench.layers import recipes_option
from hemibit.console.models import DECODE_MODE_HELP, prepare_transformers
from hemibit.console.options import as_dtype, one_of
from hemibit.console.output import Column, figure, print_table
from hemibit.measure import decoding, shapes, timer
from hemibit.measure.decoding import DecodeMode
from hemibit.measure.machine import DTYPE_NAMES, with_shares
from hemibit.planning.plan import ORIGINAL
from hemibit.quantize.convert import quantize_
from hemibit.recipes import Recipe


@dataclass(frozen=True)
class Row:
    shape: str
    recipe: str
    dtype: str
    mode: str
    kernel: str
    bytes: int
    step_us: float
    step_spread: float
    tokens_per_s: float
    speedup: float


class Decode(Suite[Row]):
    """Time a whole model's decode step at batch 1, with random weights."""

    example = "--recipes fp6,e2m1"
    shape = one(
        shapes.as_shape,
        "llama-3-8b",
        f"One of {', '.join(shapes.SHAPES)}.",
        cpu="llama-3.2-1b",
        metavar="NAME",
    )
    recipes = recipes_option("fp6")
    dtype = optional(as_dtype, "fp16, bf16 or fp32. Default: bf16 where it is fast.", metavar="NAME")
    decode_mode = optional(
        lambda text: DecodeMode(one_of(list(DecodeMode))(text)), DECODE_MODE_HELP, metavar="MODE"
    )

    def check(self) -> None:
        prepare_transformers()
        self._dtype = self.dtype or shapes.default_dtype(self.device)

    def run(self) -> Rows[Row]:
        mode, original_us = self.decode_mode, 0.0
        for done, recipe in with_shares((None, *self.recipes)):
            name = ORIGINAL if recipe is None else recipe.name
            self.progress(Step(f"{name}: making {self.shape}", done))
            model = self._build(recipe)
            mode = decoding.choose_mode(model, mode)
            self.progress(f"{name}: decoding ({mode})")
            prompt = decoding.random_tokens(model, decoding.PROMPT_TOKENS)
            step, _ = decoding.time_decoding(model, prompt, decoding.STEPS, mode)
            original_us = original_us or step.us
            yield Row(
                shape=self.shape,
                recipe=name,
                dtype=DTYPE_NAMES[self._dtype],
                mode=mode,
                kernel=decoding.kernels_used(model, 1),
                bytes=shapes.model_bytes(model),
                step_us=step.us,
                step_spread=step.spread,
                tokens_per_s=1e6 / step.us,
                speedup=original_us / step.us,
            )
            del model
            decoding.release_models()

    def profile(self) -> str:
        model = self._build(self.recipes[0])
        prompt, mode = (
            decoding.random_tokens(model, decoding.PROMPT_TOKENS),
            decoding.choose_mode(model, self.decode_mode),
        )
        decoder = decoding.make_decoder(model, prompt, decoding.STEPS, mode)
        decoder.restart()
        timer.profile_launch(decoder.step)
        kernels = decoding.kernels_used(model, 1)
        return f"{self.recipes[0].name}, {self.shape}, {DTYPE_NAMES[self._dtype]}, kernel {kernels}"

    def print(self, rows: Sequence[Row]) -> None:
        print_table(f"{self.shape} in {rows[0].dtype}: {rows[0].mode} decode at batch 1", _COLUMNS, rows)

    def _build(self, recipe: Recipe | None) -> Any:
        config = shapes.shape_config(self.shape)
        shapes.require_room(self.shape, config, self._dtype, self.device)
        model = shapes.random_model(config, self._dtype, self.device)
        if recipe is not None:
            quantize_(model, recipe)
        return model


_COLUMNS: list[Column[Row]] = [
    columns.RECIPE,
    Column("size", lambda row: format_bytes(row.bytes)),
    Column("step (ms)", lambda row: figure(row.step_us / 1e3)),
    Column("spread", lambda row: f"{row.step_spread:.0%}"),
    Column("tokens/s", lambda row: figure(row.tokens_per_s)),
    columns.SPEEDUP,
    Column("kernel", lambda row: row.kernel, words=True),
]
