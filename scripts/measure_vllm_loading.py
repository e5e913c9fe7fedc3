"""Measures the time and the GPU memory that quantizing adds while vLLM loads a dense checkpoint."""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader import get_model

from hemibit._text import format_bytes
from hemibit.measure import shapes


def write_checkpoint(shape: str, folder: Path) -> None:
    """Random bfloat16 weights, a file for each. Those of one shape have the same values."""
    model = shapes.random_model(shapes.shape_config(shape), torch.bfloat16, torch.device("meta"))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    drawn: dict[torch.Size, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.shape not in drawn:
            drawn[parameter.shape] = torch.empty_like(parameter, device="cpu").uniform_(-0.05, 0.05)
        save_file({name: drawn[parameter.shape]}, folder / f"{name}.safetensors")


def measure(folder: Path, recipe: str | None, rendezvous: str) -> str:
    overrides = {"quantization_config": {"quant_method": "hemibit", "recipe": recipe}} if recipe else {}
    arguments = EngineArgs(str(folder), hf_overrides=overrides, skip_tokenizer_init=True, enforce_eager=True)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{rendezvous}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        model = get_model(vllm_config=config)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    return (
        f"{recipe or 'dense'}: {type(model).__name__} loads in {seconds:.2f} s and holds "
        f"{format_bytes(held - before)}; the peak was {format_bytes(peak - held)} more"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="a dense checkpoint; a random one is written if it is absent"
    )
    parser.add_argument("--shape", default="llama-3-8b", choices=shapes.SHAPES, help="of the random one")
    parser.add_argument("--recipes", default="fp6,fp8")
    options = parser.parse_args()
    if not options.folder.exists():
        write_checkpoint(options.shape, options.folder)
    with tempfile.TemporaryDirectory() as rendezvous:
        measure(options.folder, None, rendezvous)  # brings the files into the page cache
        for recipe in (None, *options.recipes.split(",")):
            print(measure(options.folder, recipe, rendezvous), flush=True)


if __name__ == "__main__":
    main()
