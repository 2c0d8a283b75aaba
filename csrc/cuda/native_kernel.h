// Binds a launcher as a factory of NativeKernel capsules, which the executor launches.
#pragma once

#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "../common/kernel.h"
#include "common/runtime.h"

namespace fastcnn {
namespace detail {

template <typename Function>
class FunctionKernel final : public NativeKernel {
 public:
  FunctionKernel(const char* name, size_t operand_count, Function function)
      : name_(name), operand_count_(operand_count), function_(std::move(function)) {}

  void launch(const std::vector<void*>& addresses, const LaunchContext& context) const override {
    if (addresses.size() != operand_count_) {
      throw std::invalid_argument(std::string(name_) + ": expected " +
                                  std::to_string(operand_count_) + " operands, got " +
                                  std::to_string(addresses.size()));
    }
    function_(addresses.data(), context.stream);
  }

 private:
  const char* name_;
  size_t operand_count_;
  Function function_;
};

template <typename... Parameters, size_t... kStructs, size_t... kOperands>
void bind_launcher(pybind11::module_& module, const char* name,
                   void (*launcher)(LaunchTarget, Parameters...), std::index_sequence<kStructs...>,
                   std::index_sequence<kOperands...>) {
  using Types = std::tuple<Parameters...>;
  constexpr size_t kFirstOperand = sizeof...(kStructs);
  module.def(name, [=](int device, std::tuple_element_t<kStructs, Types>... structs) {
    const auto launch = [=](void* const* addresses, void* stream) {  // Owns copies of `structs`.
      launcher({device, stream}, structs...,
               static_cast<std::tuple_element_t<kFirstOperand + kOperands, Types>>(
                   addresses[kOperands])...);
    };
    return make_kernel_capsule(
        std::make_unique<FunctionKernel<decltype(launch)>>(name, sizeof...(kOperands), launch));
  });
}

}  // namespace detail

// `launcher` takes structs, then pointers. In Python, `name(device_index, *structs)` returns a
// kernel whose operands are those pointers.
template <typename... Parameters>
void bind_launcher(pybind11::module_& module, const char* name,
                   void (*launcher)(LaunchTarget, Parameters...)) {
  constexpr size_t kOperandCount = (size_t{std::is_pointer_v<Parameters>} + ...);
  detail::bind_launcher(module, name, launcher,
                        std::make_index_sequence<sizeof...(Parameters) - kOperandCount>(),
                        std::make_index_sequence<kOperandCount>());
}

}  // namespace fastcnn
