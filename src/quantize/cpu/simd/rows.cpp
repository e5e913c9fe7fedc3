// The shared codec applied to rows, in loops that the compiler vectorizes. Built once per target.
#include <cstdint>
#include <cstring>

#include "formats/dtypes.hpp"
#include "formats/minifloat.hpp"
#include "formats/scaled_rows.hpp"
#include "quantize/cpu/kernels.hpp"
#include "runtime/cpu/vectors.hpp"

namespace hemibit::cpu::HEMIBIT_CPU_TARGET {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "codes are moved in little-endian words");

/// Rows go through buffers of this many codes, a code a byte.
constexpr std::int64_t kChunkCols = 512;

/// Errors are summed in this many interleaved parts on every target, so that all give the same bits.
constexpr std::int64_t kErrorParts = 32;

/// The low `bits` of each 16-bit, 32-bit or 64-bit field of a word; `ones` has the lowest bit of each.
HEMIBIT_HD std::uint64_t low_bits(int bits, std::uint64_t ones) { return (ones << bits) - ones; }

constexpr int kRounds = 3;
constexpr std::uint64_t kFieldOnes[kRounds] = {0x0001000100010001, 0x0000000100000001, 1};

/// Closes the gaps between eight codes in three rounds: within twos, within fours, then within the eight.
///
///   ..hhhhhh ..gggggg ..ffffff ..eeeeee ..dddddd ..cccccc ..bbbbbb ..aaaaaa
///   ....hhhh hhgggggg ....ffff ffeeeeee ....dddd ddcccccc ....bbbb bbaaaaaa
///   ........ hhhhhhgg ggggffff ffeeeeee ........ ddddddcc ccccbbbb bbaaaaaa
///   ........ ........ hhhhhhgg ggggffff ffeeeeee ddddddcc ccccbbbb bbaaaaaa
HEMIBIT_HD std::uint64_t squeeze(std::uint64_t octet, int width) {
#pragma GCC unroll 3
  for (int round = 0; round < kRounds; ++round) {
    const int codes = 1 << round;
    const std::uint64_t mask = low_bits(codes * width, kFieldOnes[round]);
    octet = (octet & mask) | (((octet >> (codes * 8)) & mask) << (codes * width));
  }
  return octet;
}

/// The inverse of `squeeze`. Bits above the eighth code are ignored.
HEMIBIT_HD std::uint64_t spread(std::uint64_t octet, int width) {
#pragma GCC unroll 3
  for (int round = kRounds - 1; round >= 0; --round) {
    const int codes = 1 << round;
    const std::uint64_t mask = low_bits(codes * width, kFieldOnes[round]);
    octet = (octet & mask) | (((octet >> (codes * width)) & mask) << (codes * 8));
  }
  return octet;
}

/// Packs `count` codes into `row`, and overwrites `codes`. They must be padded with zeros to a multiple of 8.
void write_codes(std::uint8_t* codes, std::int64_t count, int width, std::uint8_t* row) {
  const auto octets = ceil_div<std::int64_t>(count, kCodesPerOctet);
  for (std::int64_t i = 0; i < octets; ++i) store(codes, i, squeeze(load<std::uint64_t>(codes, i), width));
  // Each store runs past its eight codes, which would overrun the row, so they go through a buffer.
  std::uint8_t packed[kChunkCols] = {};
  for (std::int64_t i = 0; i < octets; ++i) store(packed + (i * width), 0, load<std::uint64_t>(codes, i));
  std::memcpy(row, packed, row_bytes(width, count));
}

void read_codes(const std::uint8_t* row, std::int64_t count, int width, std::uint8_t* codes) {
  const auto octets = ceil_div<std::int64_t>(count, kCodesPerOctet);
  std::uint8_t packed[kChunkCols] = {};
  std::memcpy(packed, row, row_bytes(width, count));
  for (std::int64_t i = 0; i < octets; ++i) store(codes, i, load<std::uint64_t>(packed + (i * width)));
  for (std::int64_t i = 0; i < octets; ++i) store(codes, i, spread(load<std::uint64_t>(codes, i), width));
}

void encode(Format format, DType dtype, const void* x, std::int64_t count, std::uint8_t* codes) {
  visit(dtype, [=]<class T>(T) {
    const Minifloat codec = codec_of(format);
    const void* __restrict in = x;
    std::uint8_t* __restrict out = codes;
    for (std::int64_t i = 0, end = count; i < end; ++i) {
      out[i] = static_cast<std::uint8_t>(codec.encode(widen(load<T>(in, i))));
    }
  });
}

void decode(Format format, const std::uint8_t* codes, std::int64_t count, float* values) {
  const Minifloat codec = codec_of(format);
  for (std::int64_t i = 0; i < count; ++i) values[i] = codec.decode_any(codes[i]);
}

struct ErrorSums {
  /// `w` and `codes` are zero from `count` up to a multiple of kErrorParts.
  void add(Format format, const float* w, const std::uint8_t* codes, std::int64_t count, float scale) {
    float decoded[kChunkCols];
    decode(format, codes, round_up(count, kErrorParts), decoded);
    for (std::int64_t col = 0; col < count; col += kErrorParts) {
      for (std::int64_t part = 0; part < kErrorParts; ++part) {
        const double exact = w[col + part];
        const double error = exact - (static_cast<double>(decoded[col + part]) * scale);
        squared_error[part] += error * error;
        squared_norm[part] += exact * exact;
      }
    }
  }

  [[nodiscard]] RowError total() const {
    RowError sum{0, 0};
    for (std::int64_t part = 0; part < kErrorParts; ++part) {
      sum.squared_error += squared_error[part];
      sum.squared_norm += squared_norm[part];
    }
    return sum;
  }

  double squared_error[kErrorParts] = {};
  double squared_norm[kErrorParts] = {};
};

template <class T>
float quantize_row(Format format, const void* w, std::int64_t count, int width, std::uint8_t* row,
                   RowError* error) {
  std::uint32_t amax_bits = 0;
  for (std::int64_t col = 0; col < count; ++col) {
    const std::uint32_t magnitude = bits_of(widen(load<T>(w, col))) & kFloatMagnitudeMask;
    amax_bits = magnitude > amax_bits ? magnitude : amax_bits;
  }
  const float scale = row_scale<T>(format, amax_bits);

  const Minifloat codec = codec_of(format);
  ErrorSums sums;
  for (std::int64_t col = 0; col < count; col += kChunkCols) {
    const std::int64_t cols = smaller(kChunkCols, count - col);
    float values[kChunkCols];
    std::uint8_t codes[kChunkCols] = {};
    for (std::int64_t i = 0; i < cols; ++i) values[i] = widen(load<T>(w, col + i));
    for (std::int64_t i = 0; i < cols; ++i)
      codes[i] = static_cast<std::uint8_t>(codec.encode(values[i] / scale));
    for (std::int64_t i = cols; i < round_up(cols, kErrorParts); ++i) values[i] = 0;
    if (error != nullptr) sums.add(format, values, codes, cols, scale);
    write_codes(codes, cols, width, row + row_bytes(width, col));
  }
  if (error != nullptr) *error = sums.total();
  return scale;
}

float quantize(Format format, DType dtype, const void* w, std::int64_t count, int width, std::uint8_t* codes,
               RowError* error) {
  return visit(dtype, [&]<class T>(T) { return quantize_row<T>(format, w, count, width, codes, error); });
}

template <class T>
void dequantize_row(Format format, int width, const std::uint8_t* row, std::int64_t count,
                    std::uint32_t zero_point, float scale, void* out) {
  for (std::int64_t col = 0; col < count; col += kChunkCols) {
    const std::int64_t cols = smaller(kChunkCols, count - col);
    std::uint8_t codes[kChunkCols] = {};
    float decoded[kChunkCols];
    read_codes(row + row_bytes(width, col), cols, width, codes);
    if (is_integer(format)) {
      for (std::int64_t i = 0; i < cols; ++i) decoded[i] = element_value(format, codes[i], zero_point);
    } else {
      decode(format, codes, cols, decoded);
    }
    for (std::int64_t i = 0; i < cols; ++i) store(out, col + i, scaled<T>(decoded[i], scale));
  }
}

void dequantize(Format format, int width, const std::uint8_t* codes, std::int64_t count,
                std::uint32_t zero_point, float scale, DType dtype, void* out) {
  visit(dtype, [&]<class T>(T) { dequantize_row<T>(format, width, codes, count, zero_point, scale, out); });
}

}  // namespace

RowKernels row_kernels() { return {encode, decode, quantize, dequantize}; }

}  // namespace hemibit::cpu::HEMIBIT_CPU_TARGET
