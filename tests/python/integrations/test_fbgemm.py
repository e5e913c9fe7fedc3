"""`hb.from_fbgemm` against the real fbgemm_gpu, where that is installed."""

import importlib
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from recommenders import batch_for

import hemibit as hb

needs_fbgemm = pytest.mark.skipif(
    importlib.util.find_spec("fbgemm_gpu") is None, reason="fbgemm-gpu-cpu is not installed"
)
SPECS = [("users", 50, 8, "INT8"), ("items", 30, 136, "INT4"), ("tags", 9, 16, "INT2")]


@pytest.fixture(scope="module")
def apart():
    """Runs a function in another process, since FBGEMM's operators would displace those of `hb.compat`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def fbgemm_module(specs=SPECS, mode="SUM", dtype="FP32", **options):
    fbgemm = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(*spec[:3], fbgemm.SparseType[spec[3]], fbgemm.EmbeddingLocation.HOST) for spec in specs],
        device="cpu",
        pooling_mode=fbgemm.PoolingMode[mode],
        output_dtype=fbgemm.SparseType[dtype],
        **options,
    )
    module.fill_random_weights()
    for codes, scales in module.split_embedding_weights():
        if scales is not None:
            scales.copy_((torch.rand(len(codes), 2) * torch.tensor([2**-8, -1])).half().view(torch.uint8))
    return module


def compare(options, weighted):
    torch.manual_seed(0)
    module = fbgemm_module(feature_table_map=[0, 1, 1, 2], **options)
    tables = hb.from_fbgemm(module)
    assert tables.feature_tables == ("users", "items", "items", "tags")
    batch = batch_for(tables, 30, dtype=torch.int32)
    weights = torch.rand(len(batch[0])) if weighted else None
    ours, theirs = tables(*batch, weights), module(*batch, weights)
    assert theirs.abs().max() > 0.5
    # Both add up to nine values below 1 in float32, in their own ways, and then round once.
    torch.testing.assert_close(ours, theirs, rtol=torch.finfo(ours.dtype).eps, atol=2 * 9 * 9 * 2.0**-24)


def refuse():
    unnamed = hb.from_fbgemm(fbgemm_module([("", *spec[1:]) for spec in SPECS]))
    assert unnamed.feature_tables == ("0", "1", "2")
    for options, words in (
        ({"specs": [*SPECS, ("dense", 5, 8, "FP16")]}, "table 'dense' is FP16"),
        ({"specs": SPECS[:1], "mode": "NONE"}, "does not pool"),
        ({"specs": SPECS[:1], "index_remapping": [torch.arange(50, dtype=torch.int32)]}, "pruned"),
    ):
        with pytest.raises(ValueError, match=words):
            hb.from_fbgemm(fbgemm_module(**options))


@needs_fbgemm
@pytest.mark.parametrize(
    ("options", "weighted"),
    [
        ({}, False),
        ({}, True),
        ({"mode": "MEAN"}, False),
        ({"dtype": "FP16"}, False),
        ({"dtype": "BF16"}, False),
        ({"row_alignment": 16}, False),
    ],
)
def test_results_are_fbgemms(apart, options, weighted):
    apart(compare, options, weighted)


@needs_fbgemm
def test_what_cannot_be_converted_is_refused(apart):
    apart(refuse)


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="got EmbeddingBag"):
        hb.from_fbgemm(torch.nn.EmbeddingBag(3, 4))
