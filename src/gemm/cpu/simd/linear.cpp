// The linear layer's arithmetic, built once per target.
//
// A lane owns one output. It adds its products in float32, one step after another from the start of K to the
// end, and the sum is then scaled, given its bias and rounded once. Tokens never share a register.
#include <cstdint>
#include <cstring>

#include "formats/dtypes.hpp"
#include "formats/panels.hpp"
#include "gemm/cpu/simd/decoders.hpp"
#include "runtime/cpu/vectors.hpp"

#ifndef __AVX512BF16__
#include "gemm/cpu/simd/group_decoders.hpp"
#endif

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {
namespace {

constexpr int kMaxTileTokens = 6;

/// How far gemv prefetches ahead of the codes that it is decoding.
constexpr std::int64_t kGemvPrefetchBytes = 4096;

using PanelAccumulators = float[kPanelRows];

/// The operands of one token for one block. The next token's are kSlabSteps further on.
HEMIBIT_HD Operand* packed_block(const Pass& pass, std::int64_t token, std::int64_t block) {
  const std::int64_t slab = block / kBlocksPerSlab;
  return pass.x + (((slab * pass.y.rows) + token) * kSlabSteps) + (block % kBlocksPerSlab * kStepsPerBlock);
}

/// Puts the columns of one block in the order in which decoders give them.
template <class T, class Value>
HEMIBIT_HD void pack_block(const void* __restrict x, Operand* __restrict out, Value value) {
#pragma GCC unroll 1  // unrolled first, it would not be vectorized
  for (std::int64_t pair = 0; pair < kBlockPairs; ++pair) {
    const Operand low = bits_of(value(load<T>(x, pair)));
    const Operand high = bits_of(value(load<T>(x, kBlockPairs + pair)));
    if constexpr (kStepsPerPair == 1) {
      out[pair] = (low >> kWordBits) | high;
    } else {
      out[2 * pair] = low;
      out[(2 * pair) + 1] = high;
    }
  }
}

/// Pads with zeros, since the padding's zero weights would not cancel a stale NaN.
template <class T, class Value>
HEMIBIT_HD void pack_row(const Pass& pass, std::int64_t token, const void* row, Value value) {
  constexpr std::int64_t kBytes = kBlockCols * sizeof(T);
  const std::int64_t whole_blocks = pass.weight.k / kBlockCols;
  const auto* x = static_cast<const char*>(row);
  for (std::int64_t block = 0; block < whole_blocks; ++block, x += kBytes) {
    pack_block<T>(x, packed_block(pass, token, block), value);
  }
  if (const std::int64_t rest = pass.weight.k % kBlockCols; rest != 0) {
    char padded[kBytes] = {};
    std::memcpy(padded, x, rest * sizeof(T));
    pack_block<T>(padded, packed_block(pass, token, whole_blocks), value);
  }
}

void pack(const Pass& pass, std::int64_t token, DType dtype, const void* row) {
  visit(dtype, [&]<class T>(T) { pack_row<T>(pass, token, row, [](T x) { return widen(x); }); });
}

void pack_codes(const Pass& pass, std::int64_t token, Format format, const std::uint8_t* codes) {
  const Minifloat codec = codec_of(format);
  pack_row<std::uint8_t>(pass, token, codes, [codec](std::uint8_t code) { return codec.decode_any(code); });
}

/// Scales the sums of one panel, adds the bias and rounds them into y.
void write_outputs(const Pass& pass, std::int64_t panel, std::int64_t first_token, std::int64_t tokens,
                   const PanelAccumulators* acc, float gain) {
  visit(pass.y.dtype, [&]<class T>(T) {
    const std::int64_t first_row = panel * kPanelRows;
    const std::int64_t rows = smaller(kPanelRows, pass.weight.n - first_row);
    float scale[kPanelRows];
    const bool is_by_row = has_row_scales(pass.weight.format);  // a decoder applies the scales of blocks
    for (std::int64_t row = 0; row < rows; ++row)
      scale[row] = is_by_row ? pass.weight.scale[first_row + row] : 1;
    float bias[kPanelRows] = {};
    if (pass.bias != nullptr) {
      for (std::int64_t row = 0; row < rows; ++row) bias[row] = widen(load<T>(pass.bias, first_row + row));
    }
    void* const y = pass.y.data;
    for (std::int64_t token = 0; token < tokens; ++token) {
      const std::int64_t start = ((first_token + token) * pass.y.stride) + first_row;
      const float x_scale =
          pass.x_scale != nullptr ? pass.x_scale[(first_token + token) * pass.x_scale_stride] : 1;
      for (std::int64_t row = 0; row < rows; ++row) {
        store(y, start + row, narrow<T>((acc[token][row] * gain * x_scale * scale[row]) + bias[row]));
      }
    }
  });
}

/// The partial sums of kTokens tokens by kVectors vectors of rows, in registers.
template <int kTokens, int kVectors>
struct Tile {
  HEMIBIT_HD void read(const PanelAccumulators* from, std::int64_t row) {
#pragma GCC unroll 32
    for (int i = 0; i < kTokens * kVectors; ++i) {
      acc[i / kVectors][i % kVectors] = load<Floats>(from[i / kVectors] + row, i % kVectors);
    }
  }

  HEMIBIT_HD void write(PanelAccumulators* to, std::int64_t row) const {
#pragma GCC unroll 32
    for (int i = 0; i < kTokens * kVectors; ++i) {
      store(to[i / kVectors] + row, i % kVectors, acc[i / kVectors][i % kVectors]);
    }
  }

  Floats acc[kTokens][kVectors];
};

/// The widest tile of `tokens` tokens whose sums fit in `registers`.
constexpr int tile_vectors(int tokens, int registers) {
  int vectors = kPanelRows / kLanes;
  while (vectors > 1 && vectors * tokens > registers) vectors /= 2;
  return vectors;
}

/// Adds one block's products to `acc`, straight from its codes.
template <int kTokens, class Decoder>
HEMIBIT_HD void multiply_block(const Decoder& decoder, const std::uint8_t* block, const Operand* x,
                               PanelAccumulators* acc) {
  constexpr int kVectors = tile_vectors(kTokens, kVectorRegisters / 2);  // the decoder needs the other half
  Tile<kTokens, kVectors> tile;
#pragma GCC unroll 1
  for (std::int64_t row = 0; row < kPanelRows; row += kVectors * kLanes) {
    tile.read(acc, row);
#pragma GCC unroll 16
    for (int pair = 0; pair < kBlockPairs; ++pair) {
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        const Pair w = decoder.decode(block, row + (vector * kLanes), pair);
#pragma GCC unroll 8
        for (int i = 0; i < kStepsPerPair * kTokens; ++i) {
          const int step = i / kTokens;
          const int token = i % kTokens;
          const Operand operand = x[(token * kSlabSteps) + step + (std::int64_t{pair} * kStepsPerPair)];
          Floats& sum = tile.acc[token][vector];
          sum = multiply_add(w.steps[step], broadcast(operand), sum);
        }
      }
    }
    tile.write(acc, row);
  }
}

template <class Decoder, int kTokens = Decoder::kMaxGemvTokens>
void gemv(const Pass& pass, std::int64_t first_panel, std::int64_t end_panel) {
  if constexpr (kTokens > 1) {
    if (pass.y.rows < kTokens) return gemv<Decoder, kTokens - 1>(pass, first_panel, end_panel);
  }
  Decoder decoder(pass.weight);
  const std::int64_t blocks = count_blocks(pass.weight.k);
  const std::uint8_t* codes = pass.weight.codes + (first_panel * blocks * Decoder::kBlockBytes);
  for (std::int64_t panel = first_panel; panel < end_panel; ++panel) {
    alignas(kVectorBytes) PanelAccumulators acc[kTokens] = {};
    for (std::int64_t block = 0; block < blocks; ++block, codes += Decoder::kBlockBytes) {
      prefetch<Cache::kL1>(codes, kGemvPrefetchBytes, Decoder::kBlockBytes);
      decoder.seek(panel, block);
      multiply_block<kTokens>(decoder, codes, packed_block(pass, 0, block), acc);
    }
    write_outputs(pass, panel, 0, kTokens, acc, decoder.gain());
  }
}

/// Writes the operands of one block as [step][kPanelRows].
template <class Decoder>
HEMIBIT_HD void decode_block(const Decoder& decoder, const std::uint8_t* __restrict block,
                             Operand (*__restrict out)[kPanelRows]) {
#pragma GCC unroll 1
  for (std::int64_t row = 0; row < kPanelRows; row += kLanes) {
#pragma GCC unroll 16
    for (int pair = 0; pair < kBlockPairs; ++pair) {
      const Pair w = decoder.decode(block, row, pair);
      for (int step = 0; step < kStepsPerPair; ++step) {
        store(out[(pair * kStepsPerPair) + step] + row, 0, w.steps[step]);
      }
    }
  }
}

/// What a tile fetches while it multiplies, so that no later step waits for memory.
struct Lookahead {
  const Operand* x;           ///< the next tile's tokens
  const std::uint8_t* codes;  ///< the end of this slab's codes
  std::int64_t offset;        ///< where this tile's share of the next slab starts
  std::int64_t bytes;         ///< the size of that share
};

/// Prefetches are issued once a round.
constexpr std::int64_t kStepsPerRound = 4;
constexpr std::int64_t kTileBytesPerStep = kMaxTileTokens * sizeof(Operand);

/// Adds the products of a decoded slab and up to kTokens tokens to `acc`.
template <int kTokens = kMaxTileTokens>
[[gnu::noinline]] void multiply_slab(std::int64_t tokens, std::int64_t steps, const GemmScratch& scratch,
                                     const Operand* x, PanelAccumulators* acc, Lookahead ahead) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_slab<kTokens - 1>(tokens, steps, scratch, x, acc, ahead);
  }
  constexpr int kVectors = tile_vectors(kTokens, kVectorRegisters * 3 / 4);
  constexpr std::int64_t kRounds = kPanelRows / (kVectors * kLanes) * kSlabSteps / kStepsPerRound;
  const std::int64_t pace = ceil_div(ahead.bytes, kRounds);
  Tile<kTokens, kVectors> tile;
#pragma GCC unroll 1
  for (std::int64_t row = 0; row < kPanelRows; row += kVectors * kLanes) {
    tile.read(acc, row);
#pragma GCC unroll 1
    for (std::int64_t round = 0; round < steps; round += kStepsPerRound) {
      prefetch<Cache::kL1>(ahead.x, round * kTileBytesPerStep, kStepsPerRound * kTileBytesPerStep);
      prefetch<Cache::kL2>(ahead.codes, ahead.offset, pace);
      ahead.offset += pace;
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < kStepsPerRound; ++i) {
        const std::int64_t step = round + i;
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token) {
          const Operands operand = broadcast(x[(token * kSlabSteps) + step]);
#pragma GCC unroll 16
          for (int vector = 0; vector < kVectors; ++vector) {
            Floats& sum = tile.acc[token][vector];
            sum = multiply_add(load<Operands>(scratch.weights[step] + row, vector), operand, sum);
          }
        }
      }
    }
    tile.write(acc, row);
  }
}

template <class Decoder>
void gemm(const Pass& pass, std::int64_t panel, std::int64_t first_token, std::int64_t tokens,
          GemmScratch& scratch) {
  Decoder decoder(pass.weight);
  const std::int64_t blocks = count_blocks(pass.weight.k);
  const std::uint8_t* codes = pass.weight.codes + (panel * blocks * Decoder::kBlockBytes);
  const auto tiles = ceil_div<std::int64_t>(tokens, kMaxTileTokens);
  const std::int64_t share = ceil_div(kBlocksPerSlab * Decoder::kBlockBytes, tiles);

  std::memset(scratch.acc, 0, tokens * sizeof(PanelAccumulators));
  for (std::int64_t block = 0; block < blocks; block += kBlocksPerSlab) {
    const std::int64_t steps = smaller(kSlabSteps, (blocks - block) * kStepsPerBlock);
    for (std::int64_t step = 0; step < steps; step += kStepsPerBlock, codes += Decoder::kBlockBytes) {
      decoder.seek(panel, block + (step / kStepsPerBlock));
      decode_block(decoder, codes, scratch.weights + step);
    }
    const Operand* x = packed_block(pass, first_token, block);
    const std::int64_t next_block = block + kBlocksPerSlab < blocks ? block + kBlocksPerSlab : 0;
    // Tiles are of even size, since one of few tokens cannot keep the multipliers busy.
    for (std::int64_t tile = 0, token = 0; tile < tiles; ++tile) {
      const std::int64_t count = (tokens / tiles) + (tile < tokens % tiles ? 1 : 0);
      const Operand* next_x =
          tile + 1 < tiles ? x + ((token + count) * kSlabSteps) : packed_block(pass, first_token, next_block);
      multiply_slab(count, steps, scratch, x + (token * kSlabSteps), scratch.acc + token,
                    {next_x, codes, tile * share, share});
      token += count;
    }
  }
  write_outputs(pass, panel, first_token, tokens, scratch.acc, decoder.gain());
}

template <class Decoder>
LinearKernels kernels_with() {
  LinearKernels kernels{
      .target = HEMIBIT_CPU_TARGET_NAME,
      .steps_per_block = kStepsPerBlock,
      .max_gemv_tokens = Decoder::kMaxGemvTokens,
      .pack = pack,
      .pack_codes = pack_codes,
      .gemv = nullptr,
      .gemm = gemm<Decoder>,
  };
  if constexpr (Decoder::kMaxGemvTokens > 0) kernels.gemv = gemv<Decoder>;
  return kernels;
}

#ifndef __AVX512BF16__
template <int kMinBits = 2>
LinearKernels integer_kernels(int bits) {
  if constexpr (kMinBits < 8) {
    if (bits > kMinBits) return integer_kernels<kMinBits + 1>(bits);
  }
  return kernels_with<IntegerDecoder<kMinBits>>();
}

/// The kernels for a format that `fits_panels` and is no row-scaled minifloat.
template <template <int, bool> class Decoder>
LinearKernels scaling_kernels(Format format) {
  if (is_integer(format)) return integer_kernels(format.bits());
  if (format.bits() == 4) return kernels_with<ScalingDecoder<Decoder<4, false>>>();
  if (format.bits() == 6) return kernels_with<ScalingDecoder<Decoder<6, false>>>();
  return kernels_with<ScalingDecoder<Decoder<8, false>>>();
}
#endif

/// The kernels for a row-scaled minifloat of kMinBits to 8 bits.
template <template <int, bool> class Decoder, int kMinBits = 3>
LinearKernels kernels_for(Format format) {
  if constexpr (kMinBits < 8) {
    if (codec_of(format).bits() > kMinBits) return kernels_for<Decoder, kMinBits + 1>(format);
  } else if (format.is_sparse()) {
    return kernels_with<Decoder<8, true>>();
  }
  return kernels_with<Decoder<kMinBits, false>>();
}

}  // namespace

LinearKernels linear_kernels(Format format, [[maybe_unused]] DType activations) {
  const bool scales = !is_row_scaled_minifloat(format);
#ifdef __AVX512BF16__
  // bfloat16 cannot hold a scaled weight exactly.
  if (activations != DType::kBFloat16 || scales) return avx512::linear_kernels(format, activations);
  return kernels_for<TableDecoder>(format);
#elif defined(__AVX512BW__)
  return scales ? scaling_kernels<TableDecoder>(format) : kernels_for<TableDecoder>(format);
#elif defined(__AVX2__)
  if (scales) return scaling_kernels<Float16Decoder>(format);
  // With as many exponent bits as float16, the top codes would read as infinity and NaN.
  constexpr int kWide = float16_codec().ebits;
  return format.ebits < kWide ? kernels_for<Float16Decoder>(format)
                              : kernels_for<BFloat16Decoder, 1 + kWide>(format);
#else
  return scales ? scaling_kernels<BFloat16Decoder>(format) : kernels_for<BFloat16Decoder>(format);
#endif
}

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
