// Runs a grouped convolution as one Winograd convolution per group.
#pragma once

#include "runtime/task_queue.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// The channels of a tensor for `channels` of a group, where each group has `group_size`.
inline Range get_tensor_channels(Range channels, Index group, Index group_size) {
  return shift_range(channels, group * group_size);
}

// Calls `body(group, context)` for each group. A worker takes whole groups, which need no barrier,
// and all workers share each group of a remainder that would leave some of them idle.
// Groups have disjoint channels, so concurrent ones may use the same task's TaskSums.
template <class Body>
void for_each_group(Index group_count, ParallelContext context, const Body& body) {
  const bool is_balanced = context.get_balanced_split_count(group_count) == 1;
  const Index serial_count = group_count - (is_balanced ? 0 : group_count % context.worker_count());
  if (serial_count > 0) {
    TaskQueue queue(context, serial_count);
    context.run([&](int worker) {
      queue.run_items(worker, [&](Index group, Index) { body(group, ParallelContext(1)); });
    });
  }
  for (Index group = serial_count; group < group_count; ++group) body(group, context);
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc
