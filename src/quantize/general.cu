// The slow quantizer and dequantizer that take any format on either device.
#include <cstdint>

#include "formats/general_codec.hpp"
#include "formats/group_writer.hpp"
#include "quantize/backend.hpp"
#include "runtime/for_each_piece.cuh"

namespace hemibit {
namespace {

template <class T>
struct WriteScale {
  GeneralWriter<T> writer;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t col) const { writer.write_scale(row, col); }
};

template <class T>
struct WriteRow {
  GeneralWriter<T> writer;
  RowError* errors;  ///< or null

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t /*piece*/) const {
    const RowError error = writer.write_row(row);
    if (errors != nullptr) errors[row] = error;
  }
};

template <class T>
struct ReadElement {
  GeneralReader weight;
  Matrix out;
  std::int64_t first_row;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t col) const {
    const GeneralReader::Element element = weight.at(first_row + row, col);
    static_cast<T*>(out.data)[(row * out.stride) + col] = scaled<T>(element.value, element.scale);
  }
};

struct CopyByte {
  QuantizedMatrix from;
  std::uint8_t* to;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t byte) const {
    to[(row * from.stride) + byte] = from.codes[(row * from.stride) + byte];
  }
};

struct RepackOctet {
  QuantizedMatrix from;
  Layout layout;
  std::uint8_t* to;

  HEMIBIT_HD void operator()(std::int64_t row, std::int64_t index) const {
    const std::int64_t first = index * kCodesPerOctet;
    const int count = elements_left(from.k, first, kCodesPerOctet);
    const int from_width = code_width(from.format, from.layout);
    const int width = code_width(from.format, layout);
    const std::uint64_t source =
        read_bytes(from.codes + (row * from.stride) + (index * from_width), ceil_div(count * from_width, 8));
    const std::uint64_t mask = (1U << stored_bits(from.format)) - 1;
    std::uint64_t octet = 0;
    for (int i = 0; i < count; ++i) octet |= ((source >> (i * from_width)) & mask) << (i * width);
    store_octet(to + (row * row_bytes(width, from.k)), width, first, count, octet);
  }
};

}  // namespace

void general_quantize(const Context& context, Format format, ConstMatrix w, Layout layout,
                      std::uint8_t* codes, float* scale, RowError* errors) {
  visit(w.dtype, [&]<class T>(T) {
    const std::int64_t cols = larger<std::int64_t>(w.cols, 1);  // an empty row still has a scale and an error
    if (is_integer(format) || has_groups(format)) {
      HEMIBIT_DISPATCH(for_each_piece, context, w.rows, cols, cols,
                       WriteGroups<T>{format, layout, w, codes, scale, errors});
      return;
    }
    const GeneralWriter<T> writer{format, layout, w, codes, scale};
    const ScaleGrid& grid = writer.grid;
    HEMIBIT_DISPATCH(for_each_piece, context, grid.rows, grid.cols * grid.block_cols, grid.block_cols,
                     WriteScale<T>{writer});
    HEMIBIT_DISPATCH(for_each_piece, context, w.rows, cols, cols, WriteRow<T>{writer, errors});
  });
}

void general_dequantize(const Context& context, const Weight& weight, Matrix out, std::int64_t first_row) {
  visit(out.dtype, [&]<class T>(T) {
    HEMIBIT_DISPATCH(for_each_piece, context, out.rows, out.cols, 1,
                     ReadElement<T>{GeneralReader(as_matrix(weight)), out, first_row});
  });
}

void general_repack(const Context& context, const Weight& from, Layout to, std::uint8_t* codes) {
  const QuantizedMatrix rows = as_matrix(from);
  if (from.layout == to) {
    HEMIBIT_DISPATCH(for_each_piece, context, rows.n, rows.stride, 1, CopyByte{rows, codes});
  } else {
    HEMIBIT_DISPATCH(for_each_piece, context, rows.n, rows.k, kCodesPerOctet, RepackOctet{rows, to, codes});
  }
}

}  // namespace hemibit
