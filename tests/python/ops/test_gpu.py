"""What only a GPU has: the Hopper tiles, streams, graphs and device memory."""

import threading

import pytest
import torch
import torch.nn.functional as F
from catalogue import PRODUCTS, Setting
from fp8_reference import E5M2, PAIRS, exact, mean_error, operand
from reference import assert_product, random_layer, same_bits
from torch import nn

import hemibit as hb

# A hang in a barrier never returns to Python, so the time limit must end the process.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60, method="thread")]

RECIPES = ["fp6", "fp8", "fp6-a8", hb.SparseFP8(prune=True), "fp8-sparse-act"]


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    with hb.limit_kernels(cuda="hopper"):
        yield


def tokens(m, k, dtype=torch.bfloat16):
    return torch.randn(m, k, device="cuda", dtype=dtype)


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", ["linear-e3m2", "linear-fp8", "linear-fp6-a8", "linear-fp8-sparse"])
@pytest.mark.parametrize(("n", "k"), [(16_000, 200), (2_111, 4_100), (17_000, 8_200), (8_190, 28_672)])
def test_the_chosen_tiles_of_large_layers(name, n, k):
    operation = PRODUCTS[name](Setting(n, k, "cuda", torch.bfloat16, True, "integers"))
    for m in (1, 15, 63, 127, 255, 511, 1030, 2048):
        x = operation.tokens(m)
        operation.check(x, operation(x))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("k", [24, 200, 1001, 2048, 4096, 8192, 20_000])
@pytest.mark.parametrize("recipe", ["fp8", "fp8-fast", "fp6-a8"])
def test_a_layer_quantizes_each_token_alone_in_blocks_of_every_shape(recipe, k):
    """The weights pick columns, so y shows the codes. Neighbouring tokens differ in size by up to 1e30."""
    columns = torch.randint(k, (8192,), device="cuda")
    w = torch.zeros(8192, k, device="cuda", dtype=torch.bfloat16).scatter_(1, columns.unsqueeze(1), 28)
    weight = hb.quantize_weight(w, recipe)
    for m in (1, 5, 100, 132, 133, 255, 265, 397, 528, 701, 1100):
        x = (tokens(m, k) * 10.0 ** torch.randint(-25, 6, (m, 1), device="cuda")).bfloat16()
        restored = hb.fp8.dequantize(*hb.fp8.quantize(x), torch.float32)
        assert torch.equal(F.linear(x, weight), (28 * restored[:, columns]).bfloat16()), m


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("m", "n"), [(128, 8192), (192, 8192), (1024, 4096)])
def test_wide_tiles_stay_accurate_on_a_long_one_sided_sum(m, n):
    x, w = (operand(rows, 28_672, device="cuda", draw=torch.rand) for rows in (m, n))
    assert f"x{min(m, 256)}" in hb.fp8.kernel_for(x[0], w[0])
    assert mean_error(hb.fp8.matmul(*x, *w), exact(*x) @ exact(*w).T) < 5e-3


@pytest.mark.usefixtures("hopper")
def test_sparse_activations_reach_the_sparse_tensor_cores_with_many_tokens():
    up, down = (nn.Linear(512, 512, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    mlp = hb.SquaredReLUMLP.from_float(up, down, "fp8-sparse-act")
    layer = hb.Linear.from_float(down, "fp8-sparse-act")
    for m, is_sparse in ((64, False), (512, True)):
        first, second = mlp.kernel_for(m).split(" + ")
        assert first.endswith("_srelu")
        assert ("sparse_act" in second) == ("sparse_act" in layer.kernel_for(m)) == is_sparse


@pytest.mark.usefixtures("hopper")
def test_kernel_for_names_each_path():
    layer = random_layer(256, 256, device="cuda")
    assert layer.kernel_for(1).startswith("sm90_wgmma")
    assert random_layer(256, 256, "e3m3", "cuda").kernel_for(1) == "cuda_fused_mma_generic"
    with hb.limit_kernels(cuda="portable"):
        assert (layer.kernel_for(1), layer.kernel_for(512)) == ("cuda_fused_mma", "cuda_panels_cublas")
    with torch.autocast("cuda", torch.float16):
        assert layer.kernel_for(1) == "cuda_fused_mma"
    assert layer.half().kernel_for(1).startswith("sm90_wgmma")
    assert layer.float().kernel_for(1) == "cuda_panels_cublas"


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("x_type", "w_type"), PAIRS)
def test_dense_e5m2_takes_the_portable_kernels(x_type, w_type):
    name = hb.fp8.kernel_for(tokens(8, 256).to(x_type), tokens(256, 256).to(w_type))
    assert name == "cuda_fp8_fused_mma" if E5M2 in (x_type, w_type) else name.startswith("sm90_fp8_")


def test_several_panels():
    layer = random_layer(9_001, 8_200, device="cuda")
    x = tokens(100, 8_200)
    with hb.limit_kernels(cuda="portable"):
        assert_product(layer(x), x, layer)


@pytest.mark.parametrize("family", ["portable", "hopper"])
@pytest.mark.parametrize(("m", "k"), [(4, 4096), (4, 1001), (100, 4096)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_graphs_follow_new_inputs_and_new_weights(family, m, k, recipe):
    layer = random_layer(256, k, recipe, "cuda")
    x = tokens(m, k)
    with hb.limit_kernels(cuda=family):
        layer(x)
        graph, y = capture(lambda: layer(x))
        for _ in range(3):
            x.normal_()
            source = random_layer(256, k, recipe, "cuda")
            layer.load_state_dict(source.state_dict())
            graph.replay()
            assert same_bits(y, source(x))


def test_the_codec_can_be_captured():
    w = tokens(64, 256)
    graph, restored = capture(lambda: hb.fpx.dequantize(*hb.fpx.quantize(w, 3, 2), 3, 2))
    w.normal_()
    graph.replay()
    assert same_bits(restored, hb.quantize_weight(w.cpu(), "fp6").dequantize())


@pytest.mark.parametrize("m", [1, 16, 64, 250, 600])
@pytest.mark.parametrize("recipe", RECIPES)
def test_chained_layers_wait_for_each_other(m, recipe):
    """Each kernel starts before the last has ended, and inherits its output and its scratch memory."""
    layers = [
        hb.Linear.from_float(nn.Linear(n, 6144 - n).cuda().bfloat16(), recipe) for n in (2048, 4096) * 8
    ]
    model = nn.Sequential(*layers).requires_grad_(False)
    x = tokens(m, 2048)
    graph, y = capture(lambda: model(x))
    for _ in range(10):
        expected = x.normal_()
        for layer in layers:
            expected = layer(expected)
            torch.cuda.synchronize()
        graph.replay()
        assert same_bits(y, expected)


@pytest.mark.parametrize("m", [1, 64, 250, 600])
@pytest.mark.parametrize("recipe", ["fp8", hb.SparseFP8(prune=True), "fp8-sparse-act"])
def test_chained_blocks_share_the_gpu_with_another_stream(m, recipe):
    up, down = (nn.Linear(n, 6144 - n).cuda().bfloat16() for n in (2048, 4096))
    mlp = hb.SquaredReLUMLP.from_float(up, down, recipe).requires_grad_(False)
    inputs = [tokens(m, 2048) for _ in range(8)]
    expected = []
    for x in inputs:
        expected.append(mlp(x))
        torch.cuda.synchronize()
    graphs = [capture(lambda: [mlp(x) for x in inputs]) for _ in range(2)]
    hog = tokens(8192, 8192)
    torch.cuda.synchronize()
    for _ in range(10):
        for work in (lambda: hog @ hog, *(graph.replay for graph, _ in graphs)):
            with torch.cuda.stream(torch.cuda.Stream()):
                work()
        torch.cuda.synchronize()
        assert all(all(map(same_bits, outputs, expected)) for _, outputs in graphs)


def test_the_sparse_codecs_can_be_captured():
    def round_trip(x):
        values, meta, scale = hb.sparse.sparsify(hb.sparse.prune(x))
        return *hb.sparse.compress(hb.sparse.decompress(values, meta, 256), check=False), scale

    x = tokens(64, 256)
    graph, outputs = capture(lambda: round_trip(x))
    x.normal_()
    graph.replay()
    assert all(map(same_bits, outputs, round_trip(x.cpu())))


def test_sparse_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    q = torch.randint(0, 100, (1_100_000, 8192), dtype=torch.uint8, device="cuda").view(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    x = hb.fp8.quantize(tokens(2, 8192))
    whole, last = (
        hb.sparse.matmul(*x, *hb.sparse.compress(part, check=False), one) for part in (q, q[-256:])
    )
    torch.testing.assert_close(whole[:, -256:], last, atol=0.5, rtol=1e-2)


@pytest.mark.parametrize("recipe", RECIPES)
def test_weights_written_by_the_previous_kernel_are_seen(recipe):
    layer, *sources = (random_layer(4096, 4096, recipe, "cuda", bias=False) for _ in range(3))
    x = tokens(1, 4096)

    def swap_and_run(source):
        layer.weight.scale.copy_(source.weight.scale)
        torch.bitwise_or(source.weight.codes, 0, out=layer.weight.codes)
        return layer(x)

    graph, outputs = capture(lambda: [swap_and_run(source) for source in sources * 10])
    graph.replay()
    assert all(same_bits(y, source(x)) for y, source in zip(outputs, sources * 10, strict=True))


@pytest.mark.parametrize("m", [4, 64])
@pytest.mark.parametrize("recipe", RECIPES)
def test_graphs_replay_together(m, recipe):
    layer = random_layer(2048, 4096, recipe, "cuda")
    inputs = [tokens(m, 4096) for _ in range(4)]
    graphs = [capture(lambda x=x: torch.stack([layer(x) for _ in range(20)])) for x in inputs]
    torch.cuda.synchronize()
    for _ in range(10):
        for graph, _ in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
    torch.cuda.synchronize()
    for x, (_, outputs) in zip(inputs, graphs, strict=True):
        assert same_bits(outputs, layer(x).expand_as(outputs))


@pytest.mark.parametrize("recipe", RECIPES)
def test_threads_with_streams_of_their_own(recipe):
    layer = random_layer(4096, 4096, recipe, "cuda")
    inputs = [tokens(m, 4096) for m in (1, 16, 100, 700)]
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()
    agreed = []

    def work(x, y):
        first = layer(x)  # a thread's first CUDA call
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            agreed.append(all(torch.equal(out, y) for out in [first, *(layer(x) for _ in range(50))]))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 4


def test_operands_must_share_a_device():
    layer = random_layer(8, 64, device="cuda")
    with pytest.raises(RuntimeError, match=r"same device.*cuda:0.*on cpu"):
        layer(tokens(2, 64).cpu())
    with pytest.raises(RuntimeError, match=r"same device.*cpu.*on cuda:0"):
        layer.cpu()(tokens(2, 64))


def test_work_runs_on_the_operands_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU only")
    layer = random_layer(256, 4096, device="cuda:0").to("cuda:1")
    x = tokens(4, 4096).to("cuda:1")
    with torch.cuda.device(0):
        assert_product(layer(x), x, layer)


def extra_memory(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("family", ["portable", "hopper"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_token_dequantizes_nothing(family, recipe):
    layer = random_layer(8192, 8192, recipe, "cuda")
    x = tokens(1, 8192)
    with hb.limit_kernels(cuda=family):
        assert extra_memory(lambda: layer(x)) < 8 << 20


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("recipe", ["fp8", "fp6-a8"])
def test_fp8_layers_hold_only_their_quantized_tokens(recipe):
    layer = random_layer(10_240, 8192, recipe, "cuda")
    x = tokens(4096, 8192)
    assert extra_memory(lambda: layer(x)) < 4096 * (2 * 10_240 + 8192 + 4) + (19 << 20)


@pytest.mark.parametrize("recipe", ["fp8", "fp6-a8"])
@pytest.mark.parametrize(("n", "k"), [(9_008, 8_208), (9_001, 8_200)])
def test_fp8_in_several_panels_and_blocks(recipe, n, k):
    layer = random_layer(n, k, recipe, "cuda")
    x = tokens(6000, k)
    with hb.limit_kernels(cuda="portable"):
        native = recipe == "fp8" and n % 16 == 0 and torch.cuda.get_device_capability() >= (8, 9)
        assert layer.kernel_for(6000) == ("cuda_fp8_cublaslt" if native else "cuda_fp8_panels_cublas")
        y = layer(x).float()
    expected = F.linear(
        hb.fp8.dequantize(*hb.fp8.quantize(x), torch.float32), layer.dequantize(torch.float32)
    )
    error = (y - layer.bias - expected).abs()
    assert max(error.mean(0).max(), error.mean(1).max()) < 5e-3 * expected.abs().mean()


def test_converting_takes_less_than_a_layer_of_extra_memory():
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(6)))
    one_layer = model[0].weight.nbytes
    before = torch.cuda.memory_allocated()
    assert extra_memory(lambda: hb.quantize_(model, "fp6")) < one_layer
    assert before - torch.cuda.memory_allocated() > 6 * 0.6 * one_layer


@pytest.mark.parametrize("family", ["portable", "hopper"])
def test_offsets_past_32_bits(family):
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    with hb.limit_kernels(cuda=family):
        w, x = tokens(740_000, 8192), tokens(2, 8192)  # its codes are more than 2^32 bytes
        y = F.linear(x, hb.quantize_weight(w, "fp6"))
        last_rows = hb.quantize_weight(w[-256:], "fp6").dequantize()
        torch.testing.assert_close(y[:, -256:], F.linear(x, last_rows), atol=2, rtol=1e-2)
        del w, y

        layer = random_layer(4096, 4096, device="cuda")
        x = tokens(1_050_000, 4096)  # x and y have more than 2^32 elements
        assert_product(layer(x)[-300:], x[-300:], layer)
