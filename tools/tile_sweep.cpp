// Times a layer under every tile and split that the Hopper tile choice weighs.
// fit_tile_costs reads what this writes.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "base/require.hpp"
#include "formats/dtypes.hpp"
#include "gemm/layer.hpp"
#include "gemm/plan.hpp"
#include "gemm/sm90/tuning/chooser.hpp"
#include "hemibit/hemibit.hpp"
#include "runtime/cuda/device.hpp"

namespace hemibit::cuda::sm90 {
namespace {

constexpr const char* kUsage = R"(usage: tile_sweep RECIPE,... NxK,... M,...
Writes CSV, and fails if a candidate's result differs from that of the chosen one.
Recipes: fp6, e2m1, fp8-a16, fp6-a8, fp8, fp8-sparse, fp8-sparse-act. The last four may end in -fast, and the
last three then in -gemm, which leaves out the quantizer.
)";

constexpr std::int64_t kColdBytes = 256 << 20;  // several times L2
constexpr int kMostCalls = 128;
constexpr double kReplayMicroseconds = 500;
constexpr double kMostEstimateOverBest = 1.5;
constexpr std::size_t kMostCandidates = 28;
constexpr std::size_t kComparedValues = 1 << 16;
constexpr double kTolerance = 1e-2;  // of fast accumulation, which depends on the split

struct Recipe {
  Format format;
  LinearOptions options;
  bool is_gemm_alone = false;
};

Recipe recipe_named(std::string name) {
  const auto take_suffix = [&](const std::string& suffix) {
    const bool has_it = name.ends_with(suffix);
    if (has_it) name.resize(name.size() - suffix.size());
    return has_it;
  };
  const bool is_gemm_alone = take_suffix("-gemm");
  const LinearOptions fp8{
      .fp8_activations = true,
      .accumulation = take_suffix("-fast") ? Accumulation::kFast : Accumulation::kAccurate};
  LinearOptions sparsifying = fp8;
  sparsifying.sparse_activations = true;
  const std::map<std::string, Recipe> recipes{{"fp6", {kFp6, {}}},
                                              {"e2m1", {{2, 1}, {}}},
                                              {"fp8-a16", {kFp8E4M3, {}}},
                                              {"fp6-a8", {kFp6, fp8}},
                                              {"fp8", {kFp8E4M3, fp8, is_gemm_alone}},
                                              {"fp8-sparse", {kSparseFp8, fp8, is_gemm_alone}},
                                              {"fp8-sparse-act", {kFp8E4M3, sparsifying, is_gemm_alone}}};
  require(recipes.contains(name) && recipes.at(name).is_gemm_alone == is_gemm_alone, "unknown recipe ", name);
  return recipes.at(name);
}

template <class T>
using Buffer = std::unique_ptr<T, cudaError_t (*)(void*)>;

template <class T>
Buffer<T> allocate(std::int64_t count) {
  void* data = nullptr;
  check(cudaMalloc(&data, std::max<std::int64_t>(count, 1) * sizeof(T)), "allocating");
  return {static_cast<T*>(data), cudaFree};
}

/// Normal values, as a card's power, and so its clock, depends on the data. They repeat after a prime count.
Buffer<BFloat16> random_values(std::int64_t count) {
  std::mt19937 engine(std::random_device{}());
  std::normal_distribution<float> normal;
  std::vector<BFloat16> pool(100'003);
  std::ranges::generate(pool, [&] { return narrow<BFloat16>(normal(engine)); });
  Buffer<BFloat16> values = allocate<BFloat16>(count);
  std::int64_t filled = std::min(count, std::ssize(pool));
  check(cudaMemcpy(values.get(), pool.data(), filled * sizeof(BFloat16), cudaMemcpyHostToDevice), "copying");
  for (; filled < count; filled *= 2) {
    const std::size_t bytes = std::min(filled, count - filled) * sizeof(BFloat16);
    check(cudaMemcpy(values.get() + filled, values.get(), bytes, cudaMemcpyDeviceToDevice), "copying");
  }
  check(cudaDeviceSynchronize(), "copying");
  return values;
}

/// Enough copies of a random weight that none is in L2 when its turn comes.
struct ColdWeights {
  ColdWeights(const Context& context, const Recipe& recipe, std::int64_t n, std::int64_t k)
      : scale(allocate<float>(n)) {
    const Format format = recipe.format;
    const auto rows = allocate<std::uint8_t>(packed_bytes(format, Layout::kRows, n, k));
    const auto dense = random_values(n * k);
    quantize(context, format, {dense.get(), DType::kBFloat16, n, k, k}, Layout::kRows, rows.get(),
             scale.get());
    const Layout layout =
        resident_layout(format, Device::kCuda, DType::kBFloat16, recipe.options.fp8_activations);
    const std::int64_t bytes = packed_bytes(format, layout, n, k);
    for (std::int64_t i = 0; i < std::min<std::int64_t>(ceil_div(kColdBytes, bytes), kMostCalls); ++i) {
      codes.push_back(allocate<std::uint8_t>(bytes));
      repack(context, {format, Layout::kRows, n, k, rows.get(), scale.get()}, layout, codes.back().get());
      copies.push_back({format, layout, n, k, codes.back().get(), scale.get()});
    }
    check(cudaDeviceSynchronize(), "packing");
  }

  Buffer<float> scale;
  std::vector<Buffer<std::uint8_t>> codes;
  std::vector<Weight> copies;
};

/// The median time of `call(i)` in a graph of `calls` of them.
template <class Call>
double microseconds_of(cudaStream_t stream, int calls, Call call) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capturing");
  for (int i = 0; i < calls; ++i) call(i);
  check(cudaStreamEndCapture(stream, &graph), "capturing");
  check(cudaGraphInstantiate(&runnable, graph, 0), "instantiating");

  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event), "making an event");
  check(cudaGraphLaunch(runnable, stream), "warming up");
  std::array<float, 3> milliseconds{};
  for (float& sample : milliseconds) {
    check(cudaEventRecord(events[0], stream), "timing");
    check(cudaGraphLaunch(runnable, stream), "replaying");
    check(cudaEventRecord(events[1], stream), "timing");
    check(cudaEventSynchronize(events[1]), "running");
    check(cudaEventElapsedTime(&sample, events[0], events[1]), "timing");
  }
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
  std::ranges::sort(milliseconds);
  return 1e3 * milliseconds[milliseconds.size() / 2] / calls;
}

/// Values at an odd distance, back from the last one.
std::vector<BFloat16> sample_of(const Matrix& y) {
  const auto count = static_cast<std::size_t>(y.rows * y.cols);
  const std::size_t distance = (count / kComparedValues) | 1;
  std::vector<BFloat16> sample(ceil_div(count, distance));
  const auto* const first = static_cast<const BFloat16*>(y.data) + ((count - 1) % distance);
  const auto packed = allocate<BFloat16>(std::ssize(sample));
  check(cudaMemcpy2D(packed.get(), sizeof(BFloat16), first, distance * sizeof(BFloat16), sizeof(BFloat16),
                     sample.size(), cudaMemcpyDeviceToDevice),
        "sampling y");
  check(cudaMemcpy(sample.data(), packed.get(), sample.size() * sizeof(BFloat16), cudaMemcpyDeviceToHost),
        "copying");
  return sample;
}

double relative_distance(const std::vector<BFloat16>& y, const std::vector<BFloat16>& reference) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < y.size(); ++i) {
    const double expected = widen(reference[i]);
    error += (widen(y[i]) - expected) * (widen(y[i]) - expected);
    norm += expected * expected;
  }
  return std::sqrt(error / norm);
}

/// Returns whether all candidates agree.
bool sweep(const Context& context, const std::string& name, const ColdWeights& weights, std::int64_t m) {
  const Recipe recipe = recipe_named(name);
  const Weight& first = weights.copies.front();
  const auto tokens = random_values(m * first.k);
  const auto output = allocate<BFloat16>(m * first.n);
  const ConstMatrix x{tokens.get(), DType::kBFloat16, m, first.k, first.k};
  const Matrix y{output.get(), DType::kBFloat16, m, first.n, first.n};

  const auto codes =
      allocate<std::uint8_t>(m * (first.k + sparse_stride(first.k)));  // enough for either form
  const auto meta = allocate<std::uint8_t>(sparse_meta_bytes(m, first.k));
  const auto scale = allocate<float>(m);
  Fp8Matrix quantized{kFp8E4M3, codes.get(), m, first.k, first.k, scale.get()};
  if (recipe.options.sparse_activations) {
    sparsify(context, x, {}, codes.get(), meta.get(), scale.get());
    quantized = sparse_matrix(kFp8E4M3, codes.get(), meta.get(), m, first.k, scale.get());
  } else {
    quantize(context, kFp8E4M3, x, Layout::kBytes, codes.get(), scale.get());
  }
  const auto plan_for = [&](const Weight& weight) {
    Gemm gemm = layer_gemm(context, x, weight, nullptr, recipe.options);
    gemm.y = y;
    if (recipe.is_gemm_alone) gemm.x = {.form = Input::Form::kQuantized, .quantized = as_matrix(quantized)};
    return Plan(context, gemm);
  };

  std::ostringstream about;
  std::vector<Candidate> all;
  const Candidate* current = nullptr;
  override_choice([&](const Problem& problem, int sm_count) {
    if (all.empty()) {
      all = candidates_for(problem, sm_count);
      about << name << ',' << first.n << 'x' << first.k << ',' << m << ',' << sm_count << ',' << problem.m
            << ',' << problem.n << ',' << problem.k << ',' << problem.bits << ','
            << static_cast<int>(problem.math) << ',' << static_cast<int>(problem.sparse) << ','
            << problem.follows_quantizer;
    }
    return (current != nullptr ? *current : all.front()).choice;
  });
  plan_for(first);
  require(!all.empty(), "the Hopper kernels do not run on this GPU");
  std::ranges::sort(all, {}, &Candidate::microseconds);
  all.resize(std::min(all.size(), kMostCandidates));

  bool agree = true;
  std::vector<BFloat16> reference;
  for (const Candidate& candidate : all) {
    if (candidate.microseconds > kMostEstimateOverBest * all.front().microseconds) break;
    current = &candidate;
    const std::int64_t bytes = plan_for(first).workspace_bytes();
    const auto workspace = allocate<std::byte>(bytes);
    check(cudaMemset(y.data, 0xFF, m * first.n * sizeof(BFloat16)), "poisoning y");
    const int copies = static_cast<int>(weights.copies.size());
    const int wanted = static_cast<int>(kReplayMicroseconds / all.front().microseconds) + 1;
    const int calls = round_up(std::min(wanted, kMostCalls), copies);
    const double time = microseconds_of(stream_of(context), calls, [&](int i) {
      plan_for(weights.copies[i % weights.copies.size()]).run(workspace.get());
    });
    const std::vector<BFloat16> result = sample_of(y);
    if (reference.empty()) reference = result;
    const double distance = relative_distance(result, reference);
    if (std::isnan(distance) || distance >= kTolerance) {
      agree = false;
      std::cerr << about.str() << ": " << name_of(candidate.choice) << " is off by " << distance << '\n';
    }

    const Schedule& schedule = candidate.choice.schedule;
    std::cout << about.str() << ',' << name_of(candidate.choice) << ',' << schedule.workers << ','
              << schedule.split_tiles << ',' << schedule.worker_width << ',' << std::setprecision(4) << time
              << '\n'
              << std::flush;
  }
  override_choice({});
  return agree;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::int64_t as_extent(const std::string& text) {
  std::int64_t value = 0;
  std::istringstream stream(text);
  require(stream >> value && stream.eof() && value > 0 && value <= kMaxExtent, "not a size: ", text);
  return value;
}

bool sweep_all(const std::string& recipes, const std::string& shapes, const std::string& tokens) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream), "making a stream");
  const Context context{.device = Device::kCuda, .stream = stream};
  std::cout << "recipe,layer,tokens,sm_count,m,n,k,bits,math,sparse,follows_quantizer,tile,workers,split_"
               "tiles,worker_width,layer_us\n";
  bool agree = true;
  for (const std::string& name : split(recipes, ',')) {
    for (const std::string& shape : split(shapes, ',')) {
      const std::vector<std::string> extents = split(shape, 'x');
      require(extents.size() == 2, "not a shape NxK: ", shape);
      const ColdWeights weights(context, recipe_named(name), as_extent(extents[0]), as_extent(extents[1]));
      for (const std::string& m : split(tokens, ',')) agree &= sweep(context, name, weights, as_extent(m));
    }
  }
  return agree;
}

}  // namespace
}  // namespace hemibit::cuda::sm90

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  if (words.size() != 4) {
    std::cerr << hemibit::cuda::sm90::kUsage;
    return 2;
  }
  if (hemibit::cuda::sm90::sweep_all(words[1], words[2], words[3])) return 0;
  std::cerr << "tile_sweep: a candidate gave a different result\n";
  return 1;
} catch (const std::exception& error) {
  std::cerr << "tile_sweep: " << error.what() << '\n';
  return 1;
}
