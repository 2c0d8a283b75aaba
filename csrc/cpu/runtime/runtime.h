// The ISA-independent runtime of the CPU kernels: plans, threads and scratch memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

#include "runtime/operands.h"

namespace fastcnn {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Pair {
  Index h, w;
  constexpr Index area() const { return h * w; }
  bool operator==(const Pair&) const = default;
};

struct Range {
  Index begin, end;
  constexpr Index size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// The data cache sizes of one core.
Index get_l1_bytes();
Index get_l2_bytes();

// The threads of one call. The count is explicit because Python threads do not inherit it.
class ParallelContext {
 public:
  explicit ParallelContext(int thread_count)
      : thread_count_(thread_count), worker_count_(thread_count) {}

  int worker_count() const { return worker_count_; }

  ParallelContext limit_workers(Index max_workers) const {
    ParallelContext context = *this;
    context.worker_count_ = static_cast<int>(std::clamp<Index>(max_workers, 1, worker_count_));
    return context;
  }

  // Limits the workers so that each has at least `grain_size` units of `work`. The default is for
  // units of one element access: waking a thread costs about that many.
  ParallelContext limit_by_work(Index work, Index grain_size = 1 << 14) const {
    ParallelContext context = limit_workers(work / grain_size);
    context.is_brief_ = work / grain_size < kMinStolenGrains * context.worker_count_;
    return context;
  }

  // Whether each worker has enough work to repay a TaskQueue's stealing.
  bool allows_stealing() const { return worker_count_ > 1 && !is_brief_; }

  // The range of `worker` in an even partition of [0, count).
  Range get_partition(Index count, int worker) const {
    return {count * worker / worker_count_, count * (worker + 1) / worker_count_};
  }

  // The number of parts into which each of `count` items must be split to balance the load.
  Index get_balanced_split_count(Index count) const {
    Index split_count = 1;
    while (7 * round_up(count * split_count, worker_count_) > 8 * count * split_count)
      ++split_count;
    return split_count;
  }

  // The largest divisor of the worker count that is at most `count`.
  Index get_even_group_count(Index count) const {
    Index group_count = std::min<Index>(count, worker_count_);
    while (worker_count_ % group_count != 0) --group_count;
    return group_count;
  }

  // Calls `body(worker)` once per worker, and rethrows the first exception. Workers may run
  // sequentially, so they must not wait for each other. For a barrier, call `run` twice.
  template <class Body>
  void run(const Body& body) const {
    if (worker_count_ == 1) return body(0);
    run_parallel_region(
        [](const void* state, int worker) { (*static_cast<const Body*>(state))(worker); }, &body);
  }

  // Partitions [0, count) among the workers, and calls `body(Range)` on each non-empty range.
  template <class Body>
  void parallel_for(Index count, const Body& body) const {
    const ParallelContext context = limit_workers(count);
    if (count > 0) context.run([&](int worker) { body(context.get_partition(count, worker)); });
  }

 private:
  static constexpr Index kMinStolenGrains = 16;

  void run_parallel_region(void (*callback)(const void*, int), const void* state) const;

  int thread_count_, worker_count_;
  bool is_brief_ = false;
};

// Uninitialized, 64-byte aligned memory, followed by 64 bytes of padding for vector overruns. Each
// thread caches a bounded amount for later calls, which avoids page faults.
class ScratchBytes {
 public:
  explicit ScratchBytes(std::size_t bytes);
  ~ScratchBytes();
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;

 protected:
  void* memory_;
  std::size_t capacity_;
};

template <class T>
class Scratch : ScratchBytes {
 public:
  explicit Scratch(Index count) : ScratchBytes(count * sizeof(T)) {}
  T* data() const { return static_cast<T*>(memory_); }
  T& operator[](Index i) const { return data()[i]; }
};

// The named values that Python passes to a plan's constructor. A missing name throws.
class Options {
 public:
  virtual Index integer(const char* name) const = 0;
  virtual bool flag(const char* name) const = 0;  // Python truthiness.
  virtual double real(const char* name) const = 0;
  virtual Pair pair(const char* name) const = 0;
  virtual std::string text(const char* name) const = 0;

 protected:
  ~Options() = default;
};

// The data pointers of one call's tensors, in the order that Python passes them. None is null.
struct Tensors {
  std::array<void*, 12> addresses{};

  template <class T, class Operand>
  T* get(Operand operand) const {
    static_assert(std::is_enum_v<Operand>, "Use an enum of runtime/operands.h.");
    return static_cast<T*>(addresses[static_cast<int>(operand)]);
  }
};

// One pass of one problem, with all data-independent decisions made in advance. `run` is called
// without the GIL, and possibly by several threads at once.
class Plan {
 public:
  virtual ~Plan() = default;
  virtual void run(const Tensors& tensors, ParallelContext context) const = 0;

  // A forward plan may separate the work that depends on the weights alone. `prepare` then writes
  // `get_prepared_size()` floats to the operand kPrepared, and `run` skips that work if it is given
  // them. Their format depends on neither the thread count nor the input's size or layout.
  virtual Index get_prepared_size() const { return 0; }
  virtual void prepare(const Tensors&, ParallelContext) const {}
};

// A kernel file defines `PlanPtr name(const Options&)` in `fastcnn::FASTCNN_ISA`, and module.cpp
// lists that name.
using PlanPtr = std::unique_ptr<Plan>;

}  // namespace fastcnn
