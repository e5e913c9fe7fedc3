"""The codecs and table lookups, held bit for bit to the formulas of the docs, which run on the CPU."""

from functools import partial

import torch
import torch.nn.functional as F
from fp8_reference import E4M3, FORMATS, kept, pruned
from reference import code_values, pack_rows, same_bits

import hemibit as hb
from catalogue.inputs import Operation
from hemibit import hfp8, rowwise


def nearest_codes(x, values):
    """The nearest of a format's values, which come in the order of their codes. Ties go to the even code."""
    magnitudes, size = values[: len(values) // 2], x.double().abs().contiguous()
    middles = (magnitudes[:-1] + magnitudes[1:]) / 2
    below, above = (torch.bucketize(size, middles, right=right) for right in (False, True))
    return (torch.where(below % 2 == 0, below, above) + x.signbit() * len(magnitudes)).to(torch.uint8)


def row_scales(x, top, floor=0.0):
    scale = (x.float().abs().amax(1, keepdim=True).clamp(min=floor) / top).to(x.dtype).float()
    return scale.masked_fill(scale == 0, 1)


def scaled(values, scale, dtype):
    limit = torch.finfo(dtype).max
    return (values.float() * scale.float()).clamp(-limit, limit).to(dtype)


def fp8_rows(x, fp8):
    top = torch.finfo(fp8).max
    scale = row_scales(x, top)
    return (x.float() / scale).clamp(-top, top).to(fp8), scale


def with_plain_zeros(q):
    return (q.view(torch.uint8) * (q.float() != 0)).view(q.dtype)


class Codec(Operation):
    token_exponents = (-120, 120)
    half_token_exponents = (-20, 12)

    def expected(self, x):
        raise NotImplementedError

    def check(self, x, outputs, rows=slice(None)):
        for index, (got, expected) in enumerate(zip(outputs, self.expected(x[rows].cpu()), strict=True)):
            assert got.device == x.device
            assert same_bits(got[rows], expected), f"output {index} differs from the definition"


class Decoder(Codec):
    """The way back from another codec's outputs."""

    def __init__(self, make_encoder, setting):
        self.encoder = encoder = make_encoder(setting)
        self.width_multiple, self.token_exponents = encoder.width_multiple, encoder.token_exponents
        super().__init__(setting)

    def operands(self, x):
        return self.encoder(x)

    def run(self, *operands):
        return (self.encoder.decode(*operands),)

    def expected(self, x):
        return (self.encoder.decoded(*self.encoder.expected(x)),)


class FpxCodes(Codec):
    token_exponents = half_token_exponents = (-8, 8)

    def __init__(self, ebits, mbits, setting):
        self.format, self.values = (ebits, mbits), code_values(ebits, mbits)
        super().__init__(setting)

    def run(self, x):
        return (hb.fpx.encode(x, *self.format),)

    def expected(self, x):
        return (nearest_codes(x, self.values),)

    def decode(self, codes):
        return hb.fpx.decode(codes, *self.format)

    def decoded(self, codes):
        return self.values[codes.long()].float()


class FpxRows(FpxCodes):
    token_exponents, half_token_exponents = Codec.token_exponents, Codec.half_token_exponents

    def run(self, x):
        return hb.fpx.quantize(x, *self.format)

    def expected(self, x):
        scale = row_scales(x, self.values.max().item(), 1e-12)
        return nearest_codes(x.float() / scale, self.values), scale.squeeze(1).to(x.dtype)

    def decode(self, codes, scale):
        return hb.fpx.dequantize(codes, scale, *self.format)

    def decoded(self, codes, scale):
        return scaled(self.values[codes.long()], scale.unsqueeze(1), scale.dtype)


class Fp8Rows(Codec):
    def __init__(self, fp8, setting):
        self.fp8 = fp8
        super().__init__(setting)

    def run(self, x):
        return hb.fp8.quantize(x, self.fp8)

    def expected(self, x):
        return fp8_rows(x, self.fp8)

    def decode(self, q, scale):
        return hb.fp8.dequantize(q, scale, self.setting.dtype)

    def decoded(self, q, scale):
        return scaled(q, scale, self.setting.dtype)


class Prune(Codec):
    def run(self, x):
        return (hb.sparse.prune(x),)

    def expected(self, x):
        return (pruned(x),)


class Survey(Codec):
    """For each row, its non-zeros and how many of them 2:4 drops: what `dropped_share` adds up."""

    def run(self, x):
        return (torch.ops.hemibit.survey(x, False)[:, :2].contiguous().view(*x.shape[:-1], 2),)

    def expected(self, x):
        return (torch.stack([(x != 0).sum(1), (x != 0).sum(1) - (pruned(x) != 0).sum(1)], 1),)


class Compress(Fp8Rows):
    """Metadata has no row for each row, so it shows through `decompress`."""

    def operands(self, x):
        return super().run(x)[:1]

    def run(self, q):
        return (hb.sparse.decompress(*hb.sparse.compress(q, check=False), q.shape[-1]),)

    def expected(self, x):
        return (with_plain_zeros(pruned(fp8_rows(x, self.fp8)[0].float()).to(self.fp8)),)


class Decompress(Compress):
    def operands(self, x):
        return hb.sparse.compress(*super().operands(x), check=False)

    def run(self, values, meta):
        return (hb.sparse.decompress(values, meta, self.k),)


class Sparsify(Codec):
    token_exponents = (-60, 60)

    def __init__(self, activation, algo, fp8, setting):
        self.activation, self.algo, self.fp8 = activation, algo, fp8
        super().__init__(setting)

    def run(self, x):
        values, meta, scale = hb.sparse.sparsify(x, self.activation, algo=self.algo, dtype=self.fp8)
        return hb.sparse.decompress(values, meta, x.shape[-1]).float() + 0, scale  # + 0 drops a zero's sign

    def expected(self, x):
        x, top = x.float(), torch.finfo(self.fp8).max
        active = x.relu().square() if self.activation == "srelu" else x
        survivors = active * kept(x.abs() if self.algo == "largest_abs" else x)
        scale = survivors.abs().amax(1, keepdim=True) / top
        scale[scale < torch.finfo(torch.float32).tiny] = 1
        return (survivors * (1 / scale)).clamp(-top, top).to(self.fp8).float() + 0, scale


class Hfp8(FpxCodes):
    def __init__(self, ebits, bias, max_pos, setting):
        super().__init__(ebits, 7 - ebits, setting)
        self.format, self.max_pos = (ebits, bias), max_pos
        self.values = self.values * 2.0 ** (2 ** (ebits - 1) - 1 - bias)

    def run(self, x):
        return (hfp8.quantize(x, *self.format, self.max_pos),)

    def expected(self, x):
        return super().expected(x.float().clamp(-self.max_pos, self.max_pos))

    def decode(self, q):
        return hfp8.dequantize(q, *self.format, self.setting.dtype)

    def decoded(self, q):
        return super().decoded(q).to(self.setting.dtype)


def bytes_of(*columns):
    return torch.cat(columns, 1).contiguous().view(torch.uint8)


def floats_of(columns, dtype):
    return columns.flatten().clone().view(dtype).view(-1, 2).float().split(1, 1)


class Fp8Table(Codec):
    token_exponents = (-100, 100)

    def __init__(self, forward, setting):
        self.forward = forward
        self.elements = Hfp8(*((4, 15, 0.9375) if forward else (5, 31, 0.875)), setting)
        super().__init__(setting)

    def run(self, x):
        return (rowwise.quantize_fp8(x, self.forward),)

    def expected(self, x):
        scale = torch.tensor(self.elements.max_pos) / (1e-20 + x.float().abs().amax(1, keepdim=True))
        codes = F.pad(*self.elements.expected(x.float() * scale), (0, -self.k % 4))
        return (torch.cat([codes, bytes_of(scale, 0 * scale)], 1),)

    def decode(self, q):
        return rowwise.dequantize_fp8(q, self.forward, self.setting.dtype)

    def decoded(self, q):
        scale, _ = floats_of(q[:, -8:], torch.float32)
        return (self.elements.values[q[:, :-8].long()].float() / scale).to(self.setting.dtype)


class IntTable(Codec):
    def __init__(self, bits, half_scales, scale_first, setting):
        self.options = {"bits": bits, "half_scales": half_scales, "scale_first": scale_first}
        self.bits, self.scale_first, self.width_multiple = bits, scale_first, 8 // bits
        self.scale_dtype = torch.float16 if half_scales else torch.float32
        if half_scales:
            self.token_exponents = (-30, 12)
        super().__init__(setting)

    def run(self, x):
        return (rowwise.quantize(x, **self.options),)

    def expected(self, x):
        x, top = x.float(), 2**self.bits - 1
        low, high = x.aminmax(dim=1, keepdim=True)
        low = torch.where(x.signbit().any(1, keepdim=True), -low.abs(), low)
        if self.scale_dtype == torch.float32:
            bias, scale = low, (high - low).abs() / top
            gain = torch.tensor(255.0) / (high - low + 1e-8)
        else:
            bias = low.half().float()
            scale = ((high - bias) / top).half().float()
            gain = 1 / scale.masked_fill_(scale == 0, 1)
        codes = pack_rows(((x - bias) * gain).clamp(0, top).round(), self.bits)
        scales = bytes_of(scale.to(self.scale_dtype), bias.to(self.scale_dtype))
        return (torch.cat([scales, codes] if self.scale_first else [codes, scales], 1),)

    def decode(self, q):
        return rowwise.dequantize(q, dtype=self.setting.dtype, **self.options)

    def decoded(self, q, dtype=None):
        size = 2 * self.scale_dtype.itemsize
        q = q.roll(-size, 1) if self.scale_first else q
        scale, bias = floats_of(q[:, -size:], self.scale_dtype)
        codes = (q[:, :-size, None].long() >> torch.arange(0, 8, self.bits)).flatten(1) % 2**self.bits
        return (codes * scale.double() + bias).float().to(dtype or self.setting.dtype)


def countdown(rows):
    return torch.arange(len(rows) - 1, -1, -1, device=rows.device)


class Lookup(Decoder):
    """The table is upside down, and the indices turn it back."""

    def operands(self, x):
        (q,) = self.encoder(x.flatten(0, -2))
        return q.flip(0), countdown(q).view(x.shape[:-1])

    def run(self, q, indices):
        return (rowwise.embedding(q, indices=indices, dtype=self.setting.dtype, **self.encoder.options),)


class Bags(Lookup):
    """Bag i has row i three times, with weights that keep every step of the sum exact."""

    def operands(self, x):
        q, indices = super().operands(x.flatten(0, -2))
        weights = (0.25 + 0.25 * (torch.arange(3, device=x.device) // 2)).repeat(len(q))
        return q, indices.int().repeat_interleave(3), 3 * countdown(q).flip(0).int(), weights

    def run(self, q, indices, offsets, weights):
        options = {"dtype": self.setting.dtype, **self.encoder.options}
        return (rowwise.embedding_bag(q, options.pop("bits"), indices, offsets, "sum", weights, **options),)

    def expected(self, x):
        rows = self.encoder.decoded(*self.encoder.expected(x), torch.float32).double()
        sums = torch.zeros_like(rows).float()
        for weight in (0.25, 0.25, 0.5):
            sums = (rows * weight + sums).float()
        return (sums.to(self.setting.dtype),)


class Mixed(Codec):
    """Each row as three 8-bit tables, of a half, a sixth and a third of its width."""

    def __init__(self, setting):
        super().__init__(setting)
        self.table = IntTable(8, False, False, setting)
        self.cuts = [self.k // 2, 2 * self.k // 3]
        ends = [0, self.cuts[0] + 8, self.cuts[1] + 16, self.k + 24]
        self.offsets = torch.tensor(ends, device=setting.device)

    def operands(self, x):
        return torch.cat([self.table(part)[0] for part in x.tensor_split(self.cuts, -1)], -1), self.offsets

    def run(self, q, offsets):
        return (rowwise.dequantize_mixed(q, offsets, self.setting.dtype),)

    def expected(self, x):
        parts = (part for part in x.tensor_split(self.cuts, 1) if part.shape[1])
        return (torch.cat([self.table.decoded(*self.table.expected(part)) for part in parts], 1),)


INT_TABLES = {
    "int8": partial(IntTable, 8, False, False),
    "int8-half-first": partial(IntTable, 8, True, True),
    "int4": partial(IntTable, 4, True, False),
    "int2": partial(IntTable, 2, True, False),
}
ENCODERS = {
    **{f"codes-e{e}m{m}": partial(FpxCodes, e, m) for e, m in ((3, 2), (5, 2))},
    **{f"rows-e{e}m{m}": partial(FpxRows, e, m) for e, m in ((3, 2), (2, 1), (4, 3))},
    **{f"fp8-{name}": partial(Fp8Rows, fp8) for name, fp8 in FORMATS.items()},
    "hfp8": partial(Hfp8, 4, 14, 1.875),
    "table-fp8-forward": partial(Fp8Table, True),
    "table-fp8-backward": partial(Fp8Table, False),
    **{f"table-{name}": make for name, make in INT_TABLES.items()},
}
CODECS = {
    **{f"encode-{name}": make for name, make in ENCODERS.items()},
    **{f"decode-{name}": partial(Decoder, make) for name, make in ENCODERS.items()},
    **{f"embedding-{name}": partial(Lookup, make) for name, make in INT_TABLES.items()},
    **{f"bags-{name}": partial(Bags, make) for name, make in INT_TABLES.items()},
    "mixed": Mixed,
    "prune": Prune,
    "survey": Survey,
    **{f"compress-{name}": partial(Compress, fp8) for name, fp8 in FORMATS.items()},
    "decompress": partial(Decompress, E4M3),
    "sparsify-srelu": partial(Sparsify, "srelu", "largest", E4M3),
    "sparsify-largest": partial(Sparsify, "identity", "largest", E4M3),
    "sparsify-largest-abs": partial(Sparsify, "identity", "largest_abs", FORMATS["e5m2"]),
}
