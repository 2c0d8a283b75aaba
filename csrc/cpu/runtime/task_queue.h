// Work stealing. Cores differ in speed if they are of two types, or share their units with another
// hardware thread, and with a static partition the faster ones would wait.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/runtime.h"

namespace fastcnn {

// A task's items depend on the worker count, but not on timing. So a reduction gives the same bits
// in every run if it keeps its partial sums by `index`, and not by worker.
struct Task {
  Index index;
  Range items;
};

// Splits each worker's partition of [0, item_count) into tasks of decreasing size. A worker runs
// its own in order, then takes those that its neighbors have not reached, from the last.
class TaskQueue {
 public:
  TaskQueue(ParallelContext context, Index item_count)
      : context_(context),
        item_count_(item_count),
        tasks_per_worker_(
            context.allows_stealing() ? get_max_task_count(context) / context.worker_count() : 1),
        claims_(tasks_per_worker_ > 1 ? context.worker_count() : 0) {}

  // Bounds `Task::index` for this context and those with fewer workers.
  static Index get_max_task_count(ParallelContext context) {
    const Index workers = context.worker_count();
    return std::max(workers, std::min(kMaxTasksPerWorker * workers, kMaxTasks));
  }

  // Calls `body(Task)` for non-empty tasks until none is left. Each worker must call it once.
  template <class Body>
  void run(int worker, const Body& body) {
    Index step = 0;
    for (Task task; claim_next(worker, step, task);) body(task);
  }

  // The same, but it calls `body(item, task index)` for each item.
  template <class Body>
  void run_items(int worker, const Body& body) {
    run(worker, [&](Task task) {
      for (Index item = task.items.begin; item < task.items.end; ++item) body(item, task.index);
    });
  }

 private:
  static constexpr Index kMaxTasksPerWorker = 4;
  static constexpr Index kMaxTasks = 32;  // One thread adds up their partial sums.
  static constexpr Index kMaxVictims = 3;
  // The percentage of a partition that its last i tasks have.
  static constexpr Index kTailPercentages[kMaxTasksPerWorker] = {0, 7, 16, 30};

  struct alignas(64) Claims {
    std::atomic<unsigned> bits = 0;  // One per task.
  };

  bool claim_next(int worker, Index& step, Task& task) {
    const Index workers = context_.worker_count(), count = tasks_per_worker_;
    const Index owner_count = count == 1 ? 1 : std::min(workers, kMaxVictims + 1);
    for (; step < owner_count * count; ++step) {
      const int owner = (worker + step / count) % workers;
      const Index position = owner == worker ? step : count - 1 - step % count;
      const Range items{get_boundary(owner, position), get_boundary(owner, position + 1)};
      if (items.size() == 0 || (count > 1 && !claim(claims_[owner], 1u << position))) continue;
      task = {owner * count + position, items};
      ++step;
      return true;
    }
    return false;
  }

  static bool claim(Claims& claims, unsigned bit) {
    return !(claims.bits.load(std::memory_order_relaxed) & bit) &&
           !(claims.bits.fetch_or(bit, std::memory_order_relaxed) & bit);
  }

  Index get_boundary(int owner, Index position) const {
    const Range partition = context_.get_partition(item_count_, owner);
    if (position == 0) return partition.begin;
    return partition.end -
           (partition.size() * kTailPercentages[tasks_per_worker_ - position] + 50) / 100;
  }

  ParallelContext context_;
  Index item_count_, tasks_per_worker_;
  std::vector<Claims> claims_;
};

// `size` float64 sums for each task, which start at zero. Those of task 0 are cleared at once, so
// that several tasks can share them if they add to different elements.
class TaskSums {
 public:
  TaskSums(ParallelContext context, Index size)
      : size_(size),
        is_used_(size ? TaskQueue::get_max_task_count(context) : 0),
        sums_(is_used_.size() * size) {
    if (size) get(0);
  }

  double* get(Index task) const {
    double* const sums = &sums_[task * size_];
    if (!is_used_[task]) {
      is_used_[task] = true;
      std::fill_n(sums, size_, 0.0);
    }
    return sums;
  }

  // Calls `body(sums)` for each task after the first that has used them, in order.
  template <class Body>
  void for_each_other(const Body& body) const {
    for (Index task = 1; task < std::ssize(is_used_); ++task) {
      if (is_used_[task]) body(get(task));
    }
  }

  // Adds the other tasks' sums to those of task 0, and returns them.
  const double* add_up() const {
    double* const totals = get(0);
    for_each_other([&](const double* sums) {
      for (Index i = 0; i < size_; ++i) totals[i] += sums[i];
    });
    return totals;
  }

 private:
  Index size_;
  mutable std::vector<char> is_used_;
  Scratch<double> sums_;
};

}  // namespace fastcnn
