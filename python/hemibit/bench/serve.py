"""The `serve` suite: a whole model in vLLM, on hemibit's kernels and on vLLM's own."""

import importlib.util
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Final

import torch

from hemibit.bench.driver import Rows, Suite, many, one
from hemibit.bench.layers import recipes_option
from hemibit.bench.peers import describe
from hemibit.bench.workers import started
from hemibit.checkpoint import manifest
from hemibit.checkpoint.foreign import compressed_tensors, export
from hemibit.console.options import one_of, whole_number
from hemibit.console.output import Column, figure, percent, print_table, print_text, ratio
from hemibit.measure import shapes
from hemibit.planning.plan import ORIGINAL
from hemibit.recipes import FP8

_PROMPT_TOKENS: Final = 64
_LEAD_STEPS: Final = 8
_INT4: Final = {
    "quant_method": compressed_tensors.METHOD,
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128},
        }
    },
}
_BASELINES: Final = {
    "fp8-cutlass": export.settings(FP8(), ["lm_head"]),
    "int4-machete": _INT4,
    "int4-marlin": _INT4,
    "int4-humming": _INT4,
}
"""The quantization_config of each. A name ends with the `linear_backend` that vLLM is told to use."""


@dataclass(frozen=True)
class Row:
    shape: str
    weights: str
    phase: str
    tokens: int
    """In one step: the size of the batch when decoding, and the prompt's length in prefill."""
    tokens_per_s: float | None
    spread: float | None
    """The range of the rounds over their median."""
    speedup: float | None
    failure: str


@dataclass(frozen=True)
class _Job:
    """What one engine's process needs to know."""

    shape: str
    dtype: torch.dtype
    on_gpu: bool
    batches: tuple[int, ...]
    prefill: int
    steps: int
    settings: dict[str, Any] | None
    backend: str = "auto"


class Serve(Suite[Row]):
    """Time decoding and prefill in vLLM, with random weights, beside its own kernels.

    The engines start together and are timed in turn, so the device must hold them all.
    """

    example = "--recipes fp6 --baselines int4-marlin --batches 1,32"
    shape = one(
        shapes.as_shape, "llama-3-8b", f"One of {', '.join(shapes.SHAPES)}.", cpu="tiny", metavar="NAME"
    )
    recipes = recipes_option("fp6,fp8")
    baselines = many(
        one_of([*_BASELINES, "none"]),
        "fp8-cutlass",
        f"vLLM's quantized kernels: {', '.join(_BASELINES)}, or none.",
        cpu="none",
    )
    batches = many(whole_number(1, 1024), "1,32,128", "The numbers of sequences to decode.", cpu="1,4")
    prefill = one(whole_number(1, 8191), "2048", "The tokens of the prompt to prefill.", cpu="256")
    steps = one(whole_number(1, 4096), "64", "The decode steps to time.")
    rounds = one(whole_number(1, 100), "3", "How often each engine is timed.")
    timeout = one(whole_number(1, 86400), "900", "The seconds that an engine may take to start.")

    def run(self) -> Rows[Row]:
        jobs = self._jobs()
        self.progress(f"starting {len(jobs)} engines of {self.shape}")
        if importlib.util.find_spec("vllm") is None:
            raise ValueError("this suite needs vLLM; install it with pip install vllm")
        rates: dict[str, list[list[float]]] = {name: [] for name in jobs}
        with started([partial(_serve, job) for job in jobs.values()], self.timeout) as started_workers:
            workers = dict(zip(jobs, started_workers, strict=True))
            for worker in workers.values():
                worker.receive()
            for index in range(self.rounds):
                for name, worker in workers.items():
                    worker.proceed()
                    rates[name] += filter(None, [worker.receive()])
                    outcome = worker.failure or ", ".join(map(figure, rates[name][-1])) + " tokens/s"
                    self.progress(f"round {index + 1}, {name}: {outcome}")
            cases = [*(("decode", batch) for batch in self.batches), ("prefill", self.prefill)]
            for name, worker in workers.items():
                for index, case in enumerate(cases):
                    own, original = ([each[index] for each in rates[key]] for key in (name, ORIGINAL))
                    rate = statistics.median(own) if own else None
                    spread = rate and (max(own) - min(own)) / rate
                    speedup = rate / statistics.median(original) if rate and original else None
                    yield Row(self.shape, name, *case, rate, spread, speedup, worker.failure)

    def _jobs(self) -> dict[str, _Job]:
        dtype, on_gpu = shapes.default_dtype(self.device), self.device.type == "cuda"
        job = partial(_Job, self.shape, dtype, on_gpu, tuple(self.batches), self.prefill, self.steps)
        jobs = {ORIGINAL: job(None)}
        for name in self.baselines:
            if name != "none":
                jobs[f"vLLM {name}"] = job(_BASELINES[name], name.rpartition("-")[2])
        for recipe in self.recipes:
            jobs[f"hemibit {recipe.name}"] = job({"quant_method": manifest.METHOD, "recipe": recipe.name})
        return jobs

    def print(self, rows: Sequence[Row]) -> None:
        print_table(f"{self.shape} in vLLM, with the output head left dense", _COLUMNS, rows)
        for weights, failure in {row.weights: row.failure for row in rows if row.failure}.items():
            print_text(failure, label=f"{weights}: ")

    def worth_saving(self, rows: Sequence[Row]) -> bool:
        return rows[-1].phase == "prefill"


def _serve(job: _Job, connection: Connection) -> None:
    """Runs in a worker. It sends None once it is warm, and then a round's rates whenever it is asked."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to the standard output
    # An engine in this process dies with it, and leaves no other behind to hold the device's memory.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        with tempfile.TemporaryDirectory() as folder:
            engine = _start(job, folder)
        for batch in job.batches:
            _seconds(engine, batch, _PROMPT_TOKENS, _LEAD_STEPS)
        _seconds(engine, 1, job.prefill, 1)
        connection.send(None)
        with suppress(EOFError):
            while connection.recv() is None:
                connection.send(_round(engine, job))
    except Exception as failure:
        traceback.print_exc()
        connection.send(describe(failure))


def _start(job: _Job, folder: str) -> Any:
    from vllm import LLM

    config = shapes.shape_config(job.shape)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    if job.settings is not None:
        config.quantization_config = job.settings
    config.save_pretrained(folder)
    block = 16 if job.on_gpu else 128  # the tokens in a block of vLLM's key-value cache
    decoded, prefilled = (
        -(-tokens // block) * block for tokens in (_PROMPT_TOKENS + _LEAD_STEPS + job.steps, job.prefill + 1)
    )
    head_size = config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * head_size * job.dtype.itemsize
    return LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype=job.dtype,
        linear_backend=job.backend,
        enforce_eager=not job.on_gpu,
        compilation_config={"cudagraph_capture_sizes": list(job.batches)} if job.on_gpu else None,
        enable_prefix_caching=False,
        max_model_len=max(decoded, prefilled),
        max_num_seqs=max(job.batches),
        max_num_batched_tokens=max(4096, prefilled),
        # The engines share the device, so each takes only the cache that it needs, with some blocks to spare.
        kv_cache_memory_bytes=(max(max(job.batches) * decoded, prefilled) + 16 * block) * token_bytes,
        gpu_memory_utilization=0.01,
        disable_log_stats=True,
    )


def _round(engine: Any, job: _Job) -> list[float]:
    """Tokens a second, for each batch and then for prefill."""
    rates = []
    for batch in job.batches:
        # Both runs have the same prefill and the same first steps, so they differ by decode steps alone.
        short, long = (_seconds(engine, batch, _PROMPT_TOKENS, _LEAD_STEPS + n) for n in (0, job.steps))
        rates.append(batch * job.steps / (long - short))
    return [*rates, job.prefill / statistics.median(_seconds(engine, 1, job.prefill, 1) for _ in range(3))]


def _seconds(engine: Any, batch: int, length: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1000, (batch, length), generator=generator).tolist()
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = engine.generate([{"prompt_token_ids": each} for each in tokens], sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    if any(len(output.outputs[0].token_ids) != new_tokens for output in outputs):
        raise RuntimeError(f"the engine stopped before it had made {new_tokens} tokens")
    return seconds


_COLUMNS: list[Column[Row]] = [
    Column("weights", lambda row: row.weights, words=True),
    Column("phase", lambda row: row.phase, words=True),
    Column("tokens", lambda row: str(row.tokens)),
    Column("tokens/s", lambda row: figure(row.tokens_per_s)),
    Column("spread", lambda row: percent(row.spread)),
    Column("speed-up", lambda row: ratio(row.speedup)),
]
