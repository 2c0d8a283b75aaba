// Selects the direct convolution's tiles, by an estimate of a multiprocessor's cycles.
#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "conv/direct_params.cuh"

namespace fastcnn {
namespace {

constexpr double kCyclesPerSegment = 1.4;  // To copy it to shared memory.
constexpr double kCyclesPerAsyncVector = 0.6, kCyclesPerVector = 1.2;  // The same, for half tiles.
constexpr double kCyclesPerRow = 4;     // Of a half tile, for the partial cache lines at its ends.
constexpr double kLoadLatency = 700;    // Of one round of loads.
constexpr double kCyclesPerColumn = 3;  // For the epilogue of one column of a warp's MMA.
constexpr int kReservedSharedBytes = 1024;  // The driver's, for each block.
constexpr int kMaxTileSide = 128;

// Returns the even tile lengths that divide `extent` about evenly, each a fifth below the last.
std::vector<int> list_side_lengths(int extent) {
  std::vector<int> lengths;
  for (int tile_count = ceil_div(extent, kMaxTileSide);; tile_count += 1 + tile_count / 5) {
    const int length = round_up(ceil_div(extent, tile_count), 2);
    if (lengths.empty() || length < lengths.back()) lengths.push_back(length);
    if (length == 2) return lengths;
  }
}

// Calls `visit` for each candidate tiling of the output.
template <typename Visit>
void for_each_tiling(int batch_size, int height, int width, Visit&& visit) {
  const std::vector<int> widths = list_side_lengths(width);
  for (int rows : list_side_lengths(height)) {
    for (int columns : widths) {
      const int tiles_per_column = ceil_div(height, rows), tiles_per_row = ceil_div(width, columns);
      const int max_images = tiles_per_column * tiles_per_row == 1 ? std::min(batch_size, 64) : 1;
      for (int images = 1; images <= max_images; images += 1 + images / 4) {
        const int64_t count =
            int64_t{ceil_div(batch_size, images)} * tiles_per_column * tiles_per_row;
        if (count > INT32_MAX / 2) continue;
        visit(Tiling{images, rows, columns, Divisor(tiles_per_column), Divisor(tiles_per_row),
                     static_cast<int>(count)});
      }
    }
  }
}

int64_t get_input_extent(int output_size, int stride, int taps, int dilation) {
  return int64_t{output_size - 1} * stride + int64_t{std::max(taps, 1) - 1} * dilation + 1;
}

ColumnSegments make_segments(const SourceTensor& source, const InputTile& input_tile,
                             bool vectorized) {
  const bool pooled = is_pooled(source.epilogue);
  const int span = pooled ? 2 : 1, accesses = ceil_div(input_tile.channels, vectorized ? 4 : 1);
  const int inner_accesses =
      vectorized || source.strides.channel == 1 ? accesses : std::min(accesses, 4);
  const Box box(input_tile.images,
                ceil_div(input_tile.rows / span, get_segment_length(pooled, vectorized)),
                input_tile.columns / span);
  return {Divisor(inner_accesses), box, Divisor(box.count),
          round_up(accesses, inner_accesses) * box.count};
}

// A region of the source that a block copies to shared memory.
struct Region {
  int images;
  int64_t rows, columns;
  int channels;
  bool has_odd_origins;  // It may start in the middle of a pool window.
};

// The cost of copying one region.
struct Staging {
  int shared_bytes;
  int item_count;  // A thread loads one item at a time.
  double cycles;
  bool is_async;
};

// Returns nothing if the tile exceeds 2^16 floats.
std::optional<Staging> make_input_tile(InputTile& input_tile, const SourceTensor& source,
                                       const Region& region, int pitch) {
  if (static_cast<double>(region.images) * region.rows * region.columns * pitch > 1 << 16)
    return std::nullopt;
  const auto round_to_windows = [&](int pixels) {
    return is_pooled(source.epilogue) ? round_up(pixels + region.has_odd_origins, 2) : pixels;
  };
  input_tile = {region.images,
                round_to_windows(region.rows),
                round_to_windows(region.columns),
                region.channels,
                pitch,
                has_contiguous_channels(source)};
  for (bool vectorized : {false, true})
    input_tile.segments[vectorized] = make_segments(source, input_tile, vectorized);
  const int segment_count = input_tile.segments[input_tile.vectorized].count;
  return Staging{4 * input_tile.get_float_count(), segment_count, kCyclesPerSegment * segment_count,
                 false};
}

// An `ldmatrix` reads pixels `column_step` apart. After `steps_per_row` of them, it continues
// `row_step` rows below. Returns nothing if the tile exceeds 2^14 vectors.
std::optional<Staging> make_half_tile(HalfTile& tile, const SourceTensor& source,
                                      const Region& region, int64_t row_step, int64_t column_step,
                                      int steps_per_row) {
  const int vectors = ceil_div(region.channels, kHalfWidth), pixel_pitch = get_half_pitch(vectors);
  const int64_t columns = round_up(region.columns, column_step);
  if (static_cast<double>(region.images) * region.rows * columns * pixel_pitch > 1 << 14)
    return std::nullopt;
  // Pad the rows, if that lets the pixels after a row's end continue the cycle of 8 bank groups.
  int row_pitch = columns * pixel_pitch;
  for (int padded = row_pitch; padded < row_pitch + 8; ++padded) {
    if ((row_step * padded - steps_per_row * pixel_pitch) % 8 != 0) continue;
    row_pitch = padded;
    break;
  }
  const auto count_elements = [&](int pixels) {
    return is_pooled(source.epilogue) ? ceil_div(pixels + region.has_odd_origins, 2) : pixels;
  };
  const Box elements(region.images, count_elements(region.rows), count_elements(region.columns));
  tile = {static_cast<int>(region.rows),
          static_cast<int>(region.columns),
          Divisor(vectors),
          Divisor(column_step),
          pixel_pitch,
          static_cast<int>(columns / column_step * pixel_pitch),
          row_pitch,
          static_cast<int>(region.images * region.rows * row_pitch),
          elements,
          Divisor(elements.count),
          can_copy_async(source)};
  const double row_cycles =
      kCyclesPerRow +
      (tile.is_async ? kCyclesPerAsyncVector : kCyclesPerVector) * tile.columns * vectors;
  return Staging{2 * 16 * tile.size, tile.get_item_count(), region.images * tile.rows * row_cycles,
                 tile.is_async};
}

HalfWeights make_half_weights(const ConvFpropParams& params, int tap_rows, int tap_columns,
                              int columns) {
  const Strides& strides = params.weight_strides;
  const int vectors = ceil_div(params.source.channels, kHalfWidth);
  const Divisor max_tap_columns(std::max(tap_columns, 1));
  const int positions = std::max(tap_rows, 1) * max_tap_columns.value;
  const int pitch = get_half_pitch(params.max_k_size / kHalfWidth);
  if (strides.channel == 1)
    return {Box(columns, positions, vectors), WeightAxis::vector, max_tap_columns, pitch};
  if (strides.image == 1)
    return {Box(positions, vectors, columns), WeightAxis::column, max_tap_columns, pitch};
  return {Box(vectors, columns, positions), WeightAxis::position, max_tap_columns, pitch};
}

class Planner {
 public:
  Planner(const ConvShape& shape, const ConvBudget& budget)
      : budget_(budget),
        tensor_cores_(shape.tf32 || shape.dtype != Dtype::float32),
        mma_k_(budget.half_tiles ? kHalfMmaK : kMmaK),
        min_columns_(budget.half_tiles ? 16 : 8),
        max_warps_(std::min(kMaxWarps, kResidentWarps / budget.resident_blocks)),
        max_bytes_(budget.shared_bytes / budget.resident_blocks - kReservedSharedBytes) {}

  bool plan(ConvFpropParams& best, LaunchShape& launch, bool reserves_moments = false) const;
  bool plan(ConvWgradParams& best, LaunchShape& launch) const;

 private:
  int get_max_block_columns(int channels) const {
    return channels <= 8 ? min_columns_ : channels <= 16 ? 16 : 32;
  }

  // The bound is shared memory bandwidth on tensor cores, and FMA throughput otherwise.
  double estimate_mma_cycles(int columns) const {
    return tensor_cores_ ? 10 + columns / 4 : 30 + 1.8 * columns;
  }

  // Sets launch.grid.x from grid.y and grid.z, and returns the estimated cycles. One tile takes
  // `work` cycles of a multiprocessor's throughput, and `latency` cycles if its block runs alone.
  double estimate_cost(LaunchShape& launch, int tiles, double work, double latency,
                       double block_setup_cycles) const {
    const int64_t blocks_per_tile = int64_t{launch.grid.y} * launch.grid.z;
    const int64_t max_resident_blocks = budget_.multiprocessor_count * budget_.resident_blocks;
    const int rounds = ceil_div(tiles, std::max<int64_t>(1, max_resident_blocks / blocks_per_tile));
    launch.grid.x = ceil_div(tiles, rounds);
    const int64_t blocks = launch.grid.x * blocks_per_tile;
    const double busy_cycles =
        ceil_div(blocks, budget_.multiprocessor_count) * (rounds * work + block_setup_cycles);
    return busy_cycles + 0.6 * ceil_div(blocks, max_resident_blocks) * rounds * latency;
  }

  // An asynchronous copy has all its loads in flight at once, and overlaps `compute_latency`.
  static double add_load_latency(double compute_latency, const Staging& staging, int warps) {
    if (staging.is_async) return std::max(compute_latency, kLoadLatency);
    return compute_latency + kLoadLatency * ceil_div(staging.item_count, warps * kWarpSize);
  }

  ConvBudget budget_;
  bool tensor_cores_;
  int mma_k_, min_columns_, max_warps_, max_bytes_;
};

int get_phase_maximum(const ConvFpropAxis& axis, int ConvFpropAxis::Phase::* field) {
  int maximum = 0;
  for (int i = 0; i < axis.phase_count; ++i) maximum = std::max(maximum, axis.phases[i].*field);
  return maximum;
}

bool Planner::plan(ConvFpropParams& best, LaunchShape& launch, bool reserves_moments) const {
  using Phase = ConvFpropAxis::Phase;
  ConvFpropParams params = best;
  const int channels = params.source.channels;
  const int tap_rows = get_phase_maximum(params.rows, &Phase::taps),
            tap_columns = get_phase_maximum(params.columns, &Phase::taps);
  const int64_t padded_channels = round_up(channels, budget_.half_tiles ? kHalfWidth : 1);
  const int64_t k_size = round_up(padded_channels * tap_rows * tap_columns, mma_k_);
  if (k_size > max_bytes_) return false;
  params.max_k_size = k_size;
  // Thread groups read pixels two apart, so a pitch of 2 modulo 4 avoids bank conflicts.
  const int pitch = channels < 4 ? channels : (channels + 1) / 4 * 4 + 2;

  bool has_odd_origins = false;
  for (int i = 0; i < kMaxPhases; ++i)
    has_odd_origins |= (params.rows.phases[i].origin | params.columns.phases[i].origin) & 1;

  double best_cost = INFINITY;
  for (int columns = get_max_block_columns(params.output_channels); columns >= min_columns_;
       columns /= 2) {
    LaunchShape shape{};
    shape.block_columns = columns;
    shape.grid = dim3(1, ceil_div(params.output_channels, columns),
                      params.rows.phase_count * params.columns.phase_count);
    if (shape.grid.y > 65535) break;
    if (budget_.half_tiles)
      params.half_weights = make_half_weights(params, tap_rows, tap_columns, columns);
    // The biases, the weights and their offsets in the input tile.
    const int weight_bytes =
        4 * columns + (budget_.half_tiles ? 16 * columns * params.half_weights.pitch + k_size
                                          : 4 * k_size * (get_b_pitch(columns) + 1));
    const auto evaluate_tiling = [&](const Tiling& tiling) {
      const Region region{
          tiling.images,
          get_input_extent(tiling.rows, params.rows.stride, tap_rows, params.rows.dilation),
          get_input_extent(tiling.columns, params.columns.stride, tap_columns,
                           params.columns.dilation),
          channels, has_odd_origins};
      const std::optional<Staging> staging =
          budget_.half_tiles
              ? make_half_tile(params.half_tile, params.source, region,
                               int64_t{2} * params.rows.stride, int64_t{2} * params.columns.stride,
                               tiling.columns / 2)
              : make_input_tile(params.input_tile, params.source, region, pitch);
      if (!staging) return;
      params.tiling = tiling;
      params.output_tiles = Box(tiling.images, tiling.rows / 2, tiling.columns / 2);
      const int mma_count = ceil_div(params.output_tiles.count, 8),
                iterations = ceil_div(mma_count, max_warps_);
      // Warps without an MMA still load the input tile.
      shape.warps = std::max(ceil_div(mma_count, iterations),
                             std::min(max_warps_, ceil_div(staging->item_count, kWarpSize)));
      params.moments_offset =
          std::max(weight_bytes + staging->shared_bytes, 4 * kMaxWarps * kWarpSize);
      shape.shared_bytes =
          params.moments_offset + reserves_moments * shape.warps * kWarpSize * sizeof(Moments);
      if (shape.shared_bytes > max_bytes_) return;
      const double mma_cycles =
          k_size / mma_k_ * estimate_mma_cycles(columns) + kCyclesPerColumn * columns;
      const double work = mma_count * mma_cycles + staging->cycles;
      const double latency = add_load_latency(iterations * 4 * mma_cycles, *staging, shape.warps);
      const double cost = estimate_cost(shape, tiling.count, work, latency, k_size * columns / 8.0);
      if (cost < best_cost) best_cost = cost, best = params, launch = shape;
    };
    for_each_tiling(params.source.images, get_phase_maximum(params.rows, &Phase::output_size),
                    get_phase_maximum(params.columns, &Phase::output_size), evaluate_tiling);
  }
  return best_cost < INFINITY;
}

bool Planner::plan(ConvWgradParams& best, LaunchShape& launch) const {
  ConvWgradParams params = best;
  const int channels = params.input.channels, out_channels = params.gradient.channels;
  // Thread groups read consecutive channels, and their lanes consecutive pixels.
  const int pitch = channels <= 8 ? channels : (channels + 7) / 16 * 16 + 8;
  // Half tiles pad the channels, and have a row for the bias.
  const int64_t gemm_rows =
      budget_.half_tiles ? int64_t{params.taps / channels} * round_up(channels, kHalfWidth) + 1
                         : params.taps;
  const int tap_groups = ceil_div(gemm_rows, kWarpSize),
            tap_blocks = ceil_div(tap_groups, max_warps_);
  params.tap_warps = ceil_div(tap_groups, tap_blocks);
  const int slices = max_warps_ / params.tap_warps, columns = get_max_block_columns(out_channels);

  LaunchShape shape{dim3(1, ceil_div(out_channels, columns), tap_blocks), params.tap_warps * slices,
                    columns};
  if (shape.grid.y > 65535 || shape.grid.z > 65535) return false;
  const int shared_floats = shape.warps * (kWarpSize + 1) * get_b_pitch(columns);
  double best_cost = INFINITY;
  const auto evaluate_tiling = [&](const Tiling& tiling) {
    const auto get_extent = [](int output_size, const ConvAxis& axis) {
      return get_input_extent(output_size, axis.stride, axis.kernel_size, axis.dilation);
    };
    const Region input_region{tiling.images, get_extent(tiling.rows, params.rows),
                              get_extent(tiling.columns, params.columns), channels};
    const Region gradient_region{tiling.images, tiling.rows, tiling.columns, columns};
    const std::optional<Staging> input =
        budget_.half_tiles
            ? make_half_tile(params.half_input_tile, params.input, input_region, params.rows.stride,
                             params.columns.stride, tiling.columns)
            : make_input_tile(params.input_tile, params.input, input_region, pitch);
    if (!input) return;
    const std::optional<Staging> gradient =
        budget_.half_tiles ? make_half_tile(params.half_gradient_tile, params.gradient,
                                            gradient_region, 1, 1, tiling.columns)
                           : make_input_tile(params.gradient_tile, params.gradient, gradient_region,
                                             get_b_pitch(columns));
    if (!gradient) return;
    params.tiling = tiling;
    params.pixels = Box(tiling.images, tiling.rows, tiling.columns);
    const int k_size = round_up(params.pixels.count, mma_k_);
    // For each k, a row of the gradient and an offset. Half tiles have a vector of ones too.
    const int gradient_bytes =
        budget_.half_tiles ? 2 * k_size * (16 * params.half_gradient_tile.pixel_pitch + 4) + 16
                           : 4 * k_size * (get_b_pitch(columns) + 1);
    shape.shared_bytes = std::max(gradient_bytes + input->shared_bytes, 4 * shared_floats);
    if (shape.shared_bytes > max_bytes_) return;
    const double mma_cycles = k_size / mma_k_ * estimate_mma_cycles(columns);
    const double work = params.tap_warps * mma_cycles + input->cycles + gradient->cycles;
    const double latency = add_load_latency(
        add_load_latency(4 * mma_cycles / slices, *gradient, shape.warps), *input, shape.warps);
    const double cost =
        estimate_cost(shape, tiling.count, work, latency, 200 + shared_floats / 4.0);
    if (cost < best_cost) best_cost = cost, best = params, launch = shape;
  };
  for_each_tiling(params.input.images, params.rows.output_size, params.columns.output_size,
                  evaluate_tiling);
  return best_cost < INFINITY;
}

ConvFpropAxis make_fprop_axis(const ConvAxis& axis, bool pooled) {
  const int output_size = pooled ? axis.output_size / 2 * 2 : axis.output_size;
  return {axis.stride, axis.dilation, 1, 1, {{output_size, axis.kernel_size, -axis.padding, 0}}};
}

// Input i contributes through tap t to output (i + padding - t * dilation) / stride, if that is an
// integer.
ConvFpropAxis make_dgrad_axis(const ConvAxis& axis, int input_stride) {
  const int common = std::gcd(axis.stride, axis.dilation);
  ConvFpropAxis result{1, axis.dilation / common, -axis.stride / common, axis.stride};
  for (int i = 0; i < axis.stride; ++i) {
    ConvFpropAxis::Phase& phase = result.phases[i];
    phase.output_size = ceil_div(axis.input_size - i, axis.stride);
    for (int tap = 0; tap < axis.kernel_size; ++tap) {
      const int numerator = i + axis.padding - tap * axis.dilation;
      if (numerator % axis.stride == 0)
        phase = {phase.output_size, phase.taps + 1, numerator / axis.stride, tap};
    }
    phase.output_offset = i * input_stride;
  }
  return result;
}

}  // namespace

DirectConv plan_direct_conv(const ConvShape& shape, const ConvBudget& budget) {
  const Planner planner(shape, budget);
  const SourceTensor input = make_input_source(shape), gradient = make_gradient_source(shape);
  const Strides weight = Strides::make_dense(shape.in_channels, shape.rows.kernel_size,
                                             shape.columns.kernel_size, shape.weight_channels_last);
  auto passes = std::make_shared<DirectConv::Passes>();
  passes->dtype = shape.dtype;
  passes->tf32 = shape.tf32;
  passes->half_tiles = budget.half_tiles;
  DirectConv plan{passes};

  ConvFpropParams& forward = passes->forward;
  forward.source = input;
  forward.weight_strides = weight;
  forward.output_strides = gradient.mask_strides;
  forward.output_channels = shape.out_channels;
  forward.epilogue = shape.epilogue;
  forward.rows = make_fprop_axis(shape.rows, is_pooled(shape.epilogue));
  forward.columns = make_fprop_axis(shape.columns, is_pooled(shape.epilogue));
  plan.forward_fits = planner.plan(forward, passes->forward_launch, shape.feeds_batch_norm);
  plan.moments_per_channel = passes->forward_launch.grid.x;

  if (shape.rows.stride <= kMaxPhases && shape.columns.stride <= kMaxPhases) {
    ConvFpropParams& dgrad = passes->input_gradient;
    dgrad.source = gradient;
    dgrad.weight_strides = {weight.channel, weight.image, weight.row, weight.column};
    dgrad.output_strides = input.strides;
    dgrad.output_strides.row *= shape.rows.stride;
    dgrad.output_strides.column *= shape.columns.stride;
    dgrad.output_channels = shape.in_channels;
    dgrad.rows = make_dgrad_axis(shape.rows, input.strides.row);
    dgrad.columns = make_dgrad_axis(shape.columns, input.strides.column);
    plan.input_gradient_fits = planner.plan(dgrad, passes->input_gradient_launch);
  }

  const int taps = weight.image;
  passes->weight_gradient = {input, gradient, nullptr, shape.rows, shape.columns, taps};
  plan.weight_gradient_fits = planner.plan(passes->weight_gradient, passes->weight_gradient_launch);
  const int partial_count = passes->weight_gradient_launch.grid.x;
  passes->partial_sums = {nullptr,
                          nullptr,
                          nullptr,
                          partial_count,
                          taps,
                          Divisor(shape.out_channels),
                          Divisor(shape.in_channels),
                          Divisor(shape.columns.kernel_size),
                          weight};
  plan.workspace_floats = int64_t{partial_count} * passes->partial_sums.get_sum_count();
  return plan;
}

}  // namespace fastcnn
