"""Threads, streams and graphs that share one operation: each must get the bits of a call made alone."""

import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from catalogue import DISTINCT, OPERATIONS, PRODUCTS, Setting
from catalogue.inputs import all_same
from catalogue.products import BLOCKS, LAYERS
from catalogue.shapes import smallest_shapes
from reference import same_bits

import hemibit as hb

# A hang in a barrier never returns to Python, so the time limit must end the process.
pytestmark = pytest.mark.timeout(120, method="thread")

WORKERS = 4
SPLITTING = [
    *(f"linear-{recipe}" for recipe in ("e3m2", "fp8", "fp6-a8", "fp8-sparse", "fp8-sparse-act")),
    "mlp-fp8",
    "mlp-fp8-sparse-act",
]


@cache
def side_stream(index=0):
    """The same few for all tests, since cuBLAS keeps scratch memory for each stream that it meets."""
    return torch.cuda.Stream()


def in_threads(operation, inputs, repeats):
    """Every result of each thread. On a GPU each has a stream of its own."""
    start = threading.Barrier(len(inputs))

    def work(index, operands):
        start.wait()
        if not operands[0].is_cuda:
            return [operation.run(*operands) for _ in range(repeats)]
        with torch.cuda.stream(stream := side_stream(index)):
            results = [operation.run(*operands) for _ in range(repeats)]
        stream.synchronize()
        return results

    if inputs[0][0].is_cuda:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(work, range(len(inputs)), inputs))


def assert_all_as_alone(operation, inputs, results):
    for operands, repeated in zip(inputs, results, strict=True):
        alone = operation.run(*operands)
        stacked = [torch.stack([t.view(torch.uint8) for t in same]) for same in zip(*repeated, strict=True)]
        assert all((got == t.view(torch.uint8)).all() for got, t in zip(stacked, alone, strict=True))


def captured(call, stream):
    """A graph of `call` on a side stream, and its result. Any wait for the GPU would fail the capture."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # cuBLAS allocates on a stream's first call
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return graph, result


@pytest.mark.parametrize("name", DISTINCT)
def test_threads_share_an_operation(backend, name):
    n, k, counts = (256, 2048, (1, 16, 100, 300)) if backend == "cuda" else (130, 260, (1, 3, 17, 40))
    operation = OPERATIONS[name](Setting(n, k, backend))
    inputs = [operation.operands(operation.tokens(m)) for m in counts]
    assert_all_as_alone(operation, inputs, in_threads(operation, inputs, 4))


@pytest.mark.parametrize("name", ["linear-e3m2", "mlp-fp8-sparse-act", "encode-table-int4", "bags-int8"])
def test_callers_that_each_use_several_cpu_threads(name):
    operation = OPERATIONS[name](Setting(512, 1024))
    inputs = [operation.operands(operation.tokens(m)) for m in (1, 130, 150)]
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        results = in_threads(operation, inputs, 2)
    finally:
        torch.set_num_threads(before)
    assert_all_as_alone(operation, inputs, results)


@pytest.mark.gpu
@pytest.mark.parametrize("family", hb.kernels.CUDA_KERNELS)
@pytest.mark.parametrize("name", DISTINCT)
def test_a_graph_follows_new_inputs_and_new_weights(family, name):
    setting = Setting(256, 256, "cuda")
    operation = OPERATIONS[name](setting)
    with hb.limit_kernels(cuda=family):
        for m in (4, 300) if name in PRODUCTS else (4,):
            x = operation.tokens(m)
            graph, outputs = captured(lambda x=x: operation(x), side_stream())
            for _ in range(3):
                x.copy_(operation.tokens(m))
                source = OPERATIONS[name](setting) if name in LAYERS or name in BLOCKS else operation
                if source is not operation:
                    operation.module.load_state_dict(source.module.state_dict())
                graph.replay()
                assert all_same(outputs, source(x))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [hb.Embedding, hb.EmbeddingBag])
def test_a_graph_follows_a_new_table(kind):
    table, source = (kind.from_pretrained(torch.randn(9, 8).cuda(), recipe="int4-rows") for _ in range(2))
    indices = torch.randint(9, (3, 2), device="cuda")
    graph, y = captured(lambda: table(indices), side_stream())
    table.load_state_dict(source.state_dict())
    graph.replay()
    assert same_bits(y, source(indices))


def check_replaying_together(operation, inputs):
    streams = [side_stream(index) for index in range(len(inputs))]
    graphs = [
        captured(lambda x=x: [operation.run(x) for _ in range(4)], stream)
        for (x,), stream in zip(inputs, streams, strict=True)
    ]
    for _ in range(3):
        for (x,) in inputs:
            x.copy_(operation.tokens(len(x)))
        torch.cuda.synchronize()
        for (graph, _), stream in list(zip(graphs, streams, strict=True)) * 3:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert_all_as_alone(operation, inputs, [results for _, results in graphs])


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPLITTING)
def test_split_products_run_together(name):
    """Stream-K's CTAs wait for each other through scratch memory, and a cluster's through shared memory."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    with hb.limit_kernels(cuda="hopper"):
        by_split = defaultdict(list)
        for kernels, shape in smallest_shapes(PRODUCTS[name], torch.bfloat16).items():
            for split in re.findall("_splitk(?:_cluster|_helped)*", kernels):
                by_split[split].append(shape)
        assert {"_splitk", "_splitk_cluster"} <= set(by_split)
        for shapes in by_split.values():
            # Narrow tiles exchange their sums in another way than wide ones.
            for m, n, k in {min(shapes), max(shapes, key=lambda shape: min(shape[0], 256))}:
                operation = PRODUCTS[name](Setting(n, k, "cuda"))
                inputs = [(operation.tokens(m),) for _ in range(WORKERS)]
                assert_all_as_alone(operation, inputs, in_threads(operation, inputs, 4))
                check_replaying_together(operation, inputs)
