"""A valid call of every operator in `torch.ops.hemibit`."""

from dataclasses import dataclass

import torch
from fp8_reference import E4M3, E5M2, operand, sparse_operand
from reference import random_layer

import hemibit as hb
from hemibit import rowwise

ops = torch.ops.hemibit

# One more than the sizes that layouts are padded to, so that one fewer takes less memory.
M, N, K = 65, 65, 129
FP6 = hb.FPx(3, 2).format.id


@dataclass
class Call:
    name: str
    arguments: tuple
    free: str = ""
    """The sizes that nothing else is tied to, as `x:0` for the first of x and `x:-1` for its last."""

    @property
    def operator(self):
        return getattr(ops, self.name).default

    @property
    def names(self):
        return [argument.name for argument in self.operator._schema.arguments]


def weight_calls(x, recipe):
    layer = random_layer(N, K, recipe, x.device)
    w, rows = layer.weight, layer.weight.rows()
    form, linear = w.recipe.format.id, (x, w.codes, w.scale, layer.bias.detach(), *w.description)
    return [
        Call("quantize", (x, form, 1, True), "w:0 w:-1"),
        Call("repack", (rows, form, 1, N, K, w.description.layout, w.codes.clone())),
        Call("repack", (w.codes, form, w.description.layout, N, K, 1, rows.clone())),
        Call("dequantize", (w.codes, w.scale, *w.description.matrix, torch.float16)),
        Call("dequantize", (rows, w.scale, form, 1, N, K, torch.float32)),
        Call("linear" if recipe == "e3m3" else "linear_no_grad", linear, "x:0"),  # one kernel under two names
        Call("linear_kernel", (w.codes, w.scale, *w.description, M, x.dtype)),
    ]


def fp8_calls(x):
    xq, x_scale = sparse_operand(M, K, device=x.device)
    wq, w_scale = sparse_operand(N, K, device=x.device, dtype=E5M2)
    (x_values, x_meta), (w_values, w_meta) = hb.sparse.compress(xq), hb.sparse.compress(wq)
    bias = torch.randn(N, device=x.device).half()
    up, down = (random_layer(*size, x.device) for size in ((N, K, "fp8"), (N, N, "fp8-sparse-act")))
    layers = [[f.weight.codes, f.weight.scale, f.bias, list(f.weight.description)] for f in (up, down)]
    return [
        Call("matmul", (xq, x_scale, wq, w_scale, bias, torch.float16, 0, None, None)),
        Call("matmul", (xq, x_scale, w_values, w_scale, bias, torch.float16, 1, None, w_meta)),
        Call("matmul", (x_values, x_scale, wq, w_scale, bias, torch.float16, 1, x_meta, None)),
        Call("matmul_kernel", (xq, w_values, torch.float16, 1, None, w_meta), "xq:0"),
        Call("mlp", (x, *layers[0], *layers[1]), "x:0"),
        Call("mlp_kernel", (*(layer[i] for layer in layers for i in (0, 1, 3)), M, x.dtype)),
        Call("prune", (x,), "w:0 w:-1"),
        Call("survey", (x, True), "x:0 x:-1"),
        Call("survey", (operand(M, K, device=x.device)[0], False), "x:0 x:-1"),
        Call("compress", (xq,), "q:0 q:-1"),
        Call("decompress", (x_values, x_meta, K)),
        Call("sparsify", (x, x_scale, E4M3, True, False), "x:-1"),
    ]


def table_calls(x):
    x = x[:, :16].contiguous()
    q = rowwise.quantize(x, 8)
    indices, offsets, ends = (
        torch.tensor(v, device=x.device) for v in ([0, 2, 63, 1], [0, 1, 3], [0, 9, 24])
    )
    mixed = torch.cat([rowwise.quantize(part, 8) for part in (x[:, :1], x[:, :7])], 1)
    weights = torch.randn(4, device=x.device)
    fresh = [
        Call("quantize_table", (x, 0), "x:0 x:-1"),
        Call("dequantize_table", (q, 0, 1), "q:0 q:-1"),
        Call("dequantize_mixed", (mixed, ends, 0), "q:0"),
        Call("encode_hfp8", (x, 4, 7, 448.0), "x:0 x:-1"),
        Call("decode_hfp8", (q, 4, 7, 0), "q:0 q:-1"),
    ]
    return [
        *fresh,
        *(Call(f"{call.name}_out", (*call.arguments, call.operator(*call.arguments))) for call in fresh),
        Call("quantize_table_searched", (x.cpu(), 4), "x:0"),
        Call(
            "embedding_bags",
            ([q, rowwise.quantize(x, 4)], [0, 0, 2, 4, 0, -1], "a\nb", indices, offsets, 0, weights),
        ),
        Call("table_errors", (x, q, 0)),
        Call("embedding", (q, 0, indices, 2), "q:0 q:-1 indices:0 indices:-1"),
        Call(
            "embedding_bag",
            (q, 0, indices, offsets, 0, weights, False, True, 2),
            "q:0 q:-1 offsets:0 offsets:-1",
        ),
    ]


def calibration_calls(x):
    form, on = hb.Int(4, 32, zero_points=True).format.id, {"device": x.device}
    rows, scale = ops.search_scales(x, importance := torch.rand(K, **on), form)
    columns = torch.tensor([K - 1, 3, 0, 64, 7], dtype=torch.int32, **on)
    block = columns, torch.randn(M, 5, **on), torch.randn(M, 5, **on), torch.rand(5, 5, **on)
    return [
        Call("search_scales", (x, importance, form), "w:0"),
        Call("round_columns", (rows, scale, form, M, K, *block, True)),
    ]


def tensor_calls(device):
    x = torch.randn(M, K, device=device, dtype=torch.bfloat16)
    codecs = [
        Call("encode", (x, FP6), "x:0 x:-1"),
        Call("decode", (hb.fpx.encode(x, 3, 2), FP6), "codes:0 codes:-1"),
    ]
    recipes = ("fp6", "e3m3", "fp8", "fp6-a8", hb.SparseFP8(prune=True), "int4-g32-zp")
    weights = [call for recipe in recipes for call in weight_calls(x, recipe)]
    return codecs + weights + fp8_calls(x) + table_calls(x) + calibration_calls(x)


def calls_of(name, device):
    return [call for call in tensor_calls(device) if call.name == name]


def tensorless_calls():
    figures = ops.roofline_find("h100-sxm")[2]
    case = [16, 256, 256, FP6, 0, 0]
    return [
        Call("resident_layout", (FP6, True, torch.float16, False)),
        Call("packed_bytes", (FP6, 1, N, K)),
        Call("kernel_limits", ()),
        Call("set_kernel_limits", tuple(ops.kernel_limits())),
        Call("force_hopper_tile", ("",)),
        Call("best_cpu_kernels", ()),
        Call("cuda_build_version", ()),
        Call("roofline_figures", ()),
        Call("roofline_cards", ()),
        Call("roofline_find", ("h100-sxm",)),
        Call("roofline_assumed", (True,)),
        Call("roofline_check", (True, figures)),
        Call("roofline_estimate", (True, figures, case)),
        Call("roofline_torchao", ("NVIDIA H100", figures, 16, 256, 256)),
        Call("roofline_formulas", (False,)),
        Call("roofline_fit", (True, figures, case, [1e-5])),
        Call("assign", ([2.0, 0, 4, 1, 1, 2], 2, 1.0, 4.0)),
    ]


TENSOR_OPERATORS = sorted({call.name for call in tensor_calls("cpu")})
