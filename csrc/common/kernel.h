// The interface between the executor and the native kernels of the CPU and CUDA modules.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace fastcnn {

struct LaunchContext {
  int thread_count = 1;    // CPU kernels only.
  void* stream = nullptr;  // CUDA kernels only.
};

// One pass of one problem. `launch` may run without the GIL, and on several threads at once.
class NativeKernel {
 public:
  virtual ~NativeKernel() = default;
  virtual void launch(const std::vector<void*>& addresses, const LaunchContext& context) const = 0;
};

// Kernels travel between extension modules as capsules, so the modules share no pybind11 types.
constexpr const char* kKernelCapsuleName = "fastcnn.NativeKernel";

inline pybind11::capsule make_kernel_capsule(std::unique_ptr<NativeKernel> kernel) {
  return pybind11::capsule(kernel.release(), kKernelCapsuleName,
                           [](void* pointer) { delete static_cast<NativeKernel*>(pointer); });
}

// A kernel with its operands. Each operand is a byte offset into the memory of a slot.
class Launch {
 public:
  static constexpr int kNoSlot = -1;       // The operand is absent, and its address is null.
  static constexpr int kAddressSlot = -2;  // The operand's offset is its address.
  using Operand = std::pair<int, std::int64_t>;

  // From a fastcnn.executor.instructions.Launch.
  explicit Launch(pybind11::handle launch)
      : owner_(pybind11::reinterpret_borrow<pybind11::object>(launch)),
        kernel_(static_cast<NativeKernel*>(
            PyCapsule_GetPointer(launch.attr("kernel").ptr(), kKernelCapsuleName))),
        operands_(launch.attr("operands").cast<std::vector<Operand>>()) {
    if (!kernel_) throw pybind11::error_already_set();
  }

  // Sets `addresses` to those of the operands. `get_slot_address(slot)` returns a std::byte*.
  template <class GetSlotAddress>
  void resolve_operands(std::vector<void*>& addresses, GetSlotAddress get_slot_address) const {
    addresses.clear();
    for (const auto& [slot, offset] : operands_) {
      addresses.push_back(slot == kNoSlot        ? nullptr
                          : slot == kAddressSlot ? reinterpret_cast<std::byte*>(offset)
                                                 : get_slot_address(slot) + offset);
    }
  }

  const NativeKernel& kernel() const { return *kernel_; }
  const std::vector<Operand>& operands() const { return operands_; }

 private:
  pybind11::object owner_;  // Of `kernel_`, and of the constants at absolute addresses.
  const NativeKernel* kernel_;
  std::vector<Operand> operands_;
};

}  // namespace fastcnn
