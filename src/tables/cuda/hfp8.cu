// HFP8, element by element.
#include <cstdint>

#include "tables/backend.hpp"
#include "tables/cuda/pieces.cuh"

namespace hemibit::cuda {
namespace tables {
namespace {

template <class T>
struct Encoder {
  template <class P>
  __device__ void convert(const RowWalk& walk, std::int64_t first) const {
    walk([&](std::uint32_t piece) { return P::load(values + first, piece); },
         [&](std::uint32_t piece, const auto& elements) {
           P::store_codes(codes + first, piece, elements, [&](float value) { return codec.encode(value); });
         });
  }

  Hfp8Codec codec;
  const T* values;
  std::uint8_t* codes;
};

template <class T>
struct Decoder {
  template <class P>
  __device__ void convert(const RowWalk& walk, std::int64_t first) const {
    walk([&](std::uint32_t piece) { return P::load_codes(codes + first, piece); },
         [&](std::uint32_t piece, std::uint32_t loaded) {
           P::store(values + first, piece,
                    P::decode_codes(loaded, [&](int code) { return codec.decode<float>(code); }));
         });
  }

  Hfp8Codec codec;
  T* values;
  const std::uint8_t* codes;
};

/// A batch of aligned pieces for each thread.
constexpr int kBlockElements = kThreads * kBatch * 4;

template <class Converter>
__global__ void __launch_bounds__(kThreads)
    hfp8_kernel(Converter converter, std::int64_t count, bool aligned) {
  begin_dependent_kernel();
  const std::int64_t first = std::int64_t{blockIdx.x} * kBlockElements;
  if (aligned && count - first >= kBlockElements) {
    __builtin_assume(threadIdx.x < kThreads);  // so that the walk is one batch, with no test
    return converter.template convert<Piece<8, true>>({threadIdx.x, kThreads, kBlockElements / 4}, first);
  }
  const std::uint32_t elements = min(count - first, std::int64_t{kBlockElements});
  converter.template convert<Piece<8, false>>({threadIdx.x, kThreads, elements}, first);
}

template <class Converter>
void convert(const Context& context, const Converter& converter, std::int64_t count) {
  launch_blocks(context, hfp8_kernel<Converter>, ceil_div<std::int64_t>(count, kBlockElements), 0, converter,
                count,
                has_aligned_pieces<8>(0, converter.codes, 0, converter.values, 0, sizeof(*converter.values)));
}

}  // namespace
}  // namespace tables

void encode_hfp8(const Context& context, Hfp8Codec codec, const void* x, DType dtype, std::int64_t count,
                 std::uint8_t* codes) {
  visit(dtype, [&]<class T>(T) {
    tables::convert(context, tables::Encoder<T>{codec, static_cast<const T*>(x), codes}, count);
  });
}

void decode_hfp8(const Context& context, Hfp8Codec codec, const std::uint8_t* codes, std::int64_t count,
                 void* out, DType dtype) {
  visit(dtype, [&]<class T>(T) {
    tables::convert(context, tables::Decoder<T>{codec, static_cast<T*>(out), codes}, count);
  });
}

}  // namespace hemibit::cuda
