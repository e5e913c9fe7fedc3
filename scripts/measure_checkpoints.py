"""Measures what converting and loading cost, on random bfloat16 checkpoints with Llama-3-8B's layers.

Each step runs in a process of its own. Memory is the peak above that process's own after its imports.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import hemibit as hb
from hemibit import cli
from hemibit.checkpoint import files
from hemibit.checkpoint.reader import open_checkpoint
from hemibit.integrations.transformers import folder as _  # noqa: F401, so that no step is charged for importing it
from hemibit.measure import shapes

# Layers and vocabulary. The first two differ tenfold, and the last has the real model's 1 GB tables.
MODELS = {"small": (1, 1024), "large": (10, 10240), "wide": (4, 128256)}
BITS = {"fp6": 6, "fp8": 8, "fp8-sparse": 5, "e2m1": 4}


def write_model(folder: Path, layers: int, vocabulary: int) -> None:
    config = shapes.shape_config("llama-3-8b")
    config.update({"num_hidden_layers": layers, "vocab_size": vocabulary, "dtype": torch.bfloat16})
    config.architectures = [LlamaForCausalLM.__name__]
    config.save_pretrained(folder)
    state = shapes.random_model(config, torch.bfloat16, torch.device("meta")).state_dict()
    places = {key: f"part-{key.rsplit('.', 3)[0]}.safetensors" for key in state}
    values = torch.randn(1_000_003).bfloat16()
    for shard in set(places.values()):
        own = {key: state[key] for key in state if places[key] == shard}
        filled = {key: values.repeat(t.numel() // len(values) + 1)[: t.numel()] for key, t in own.items()}
        save_file({key: filled[key].view(own[key].shape) for key in own}, folder / shard, {"format": "pt"})
    (folder / files.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def convert(source: Path, out: Path, recipe: str) -> None:
    prune = ["--prune"] if recipe == "fp8-sparse" else []
    with redirect_stdout(StringIO()):
        if status := cli.main(["convert", str(source), str(out), "--recipe", recipe, *prune]):
            sys.exit(status)


def load_in_place(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    hb.load_(model, folder)
    return model


def from_pretrained(folder: Path, recipe: str | None = None) -> Any:
    extra = {} if recipe is None else {"quantization_config": hb.HemibitConfig(recipe)}
    return AutoModelForCausalLM.from_pretrained(folder, **extra)


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measured(step: Callable[..., Any], *args: Any) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    resident, allocated, done = memory("VmRSS"), [memory("RssAnon")], threading.Event()

    def sample() -> None:  # the kernel keeps no peak that leaves out the pages of mapped files
        while not done.wait(0.005):
            allocated.append(memory("RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    start, cpu_start = time.perf_counter(), time.process_time()
    model = step(*args)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    done.set()
    held = "" if model is None else f", for a model of {shapes.model_bytes(model) / 2**30:.2f} GiB"
    return (
        f"{seconds:.1f} s ({cpu_seconds:.1f} s of CPU), "
        f"{(memory('VmHWM') - resident) / 2**30:.2f} GiB resident, "
        f"{(max(allocated) - allocated[0]) / 2**30:.2f} GiB allocated{held}"
    )


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def overhead(source: Path, out: Path, bits: int) -> float:
    """Of all that is not a dense tensor, headers included, over bits / 8 bytes a weight and the scales."""
    dense, converted = open_checkpoint(source).tensors, open_checkpoint(out)
    ideal = sum(
        n * k * bits / 8 + 4 * n for n, k in (dense[f"{name}.weight"].shape for name in converted.layers)
    )
    return (size(out) - sum(tensor.nbytes for tensor in converted.tensors.values())) / ideal - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=BITS, default=["fp6"])
    parser.add_argument("--load", action="store_true", help="also load the large model in three ways")
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "dense"), Path(scratch, "converted")
            apart(write_model, source, *MODELS[name])
            print(f"{name}: {size(source) / 1e9:.2f} GB", flush=True)
            for recipe in options.recipes:
                print(f"  convert to {recipe}: {apart(measured, convert, source, out, recipe)}")
                print(f"  overhead: {overhead(source, out, BITS[recipe]):.4%}", flush=True)
                if options.load and name == "large":
                    chosen = hb.SparseFP8(prune=True) if recipe == "fp8-sparse" else recipe
                    print(f"  hb.load_: {apart(measured, load_in_place, out)}")
                    print(f"  from_pretrained: {apart(measured, from_pretrained, out)}")
                    print(f"  HemibitConfig: {apart(measured, from_pretrained, source, chosen)}", flush=True)
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
