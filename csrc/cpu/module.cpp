// fastcnn._cpu: makes a kernel for the executor, by name and instruction set.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <string_view>

#include "../common/huge_pages.h"
#include "plan_list.h"
#include "runtime/batch_tiled_kernel.h"
#include "runtime/runtime.h"

// setup.py defines FASTCNN_EACH_ISA, newest first.
#define FASTCNN_DECLARE_PLAN(isa, name) \
  namespace fastcnn::isa {              \
  PlanPtr name(const Options&);         \
  }
#define FASTCNN_DECLARE_PLANS(isa) FASTCNN_EACH_PLAN(FASTCNN_DECLARE_PLAN, isa)
FASTCNN_EACH_ISA(FASTCNN_DECLARE_PLANS)

namespace fastcnn {
namespace {

namespace py = pybind11;

struct Factory {
  std::string_view isa, name;
  PlanPtr (*make)(const Options&);
};

#define FASTCNN_FACTORY(isa, name) {#isa, #name, isa::name},
#define FASTCNN_FACTORIES(isa) FASTCNN_EACH_PLAN(FASTCNN_FACTORY, isa)
constexpr Factory kFactories[] = {FASTCNN_EACH_ISA(FASTCNN_FACTORIES)};

#define FASTCNN_NAME(isa) #isa,
constexpr const char* kBuiltIsas[] = {FASTCNN_EACH_ISA(FASTCNN_NAME)};

bool processor_runs([[maybe_unused]] std::string_view isa) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  if (isa == "avx2") return avx2;
  if (isa == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return true;
}

py::list supported_isas() {
  py::list names;
  for (const char* isa : kBuiltIsas) {
    if (processor_runs(isa)) names.append(isa);
  }
  return names;
}

class DictOptions final : public Options {
 public:
  explicit DictOptions(const py::dict& values) : values_(values) {}

  Index integer(const char* name) const override { return values_[name].cast<Index>(); }
  bool flag(const char* name) const override { return py::bool_(py::object(values_[name])); }
  double real(const char* name) const override { return values_[name].cast<double>(); }
  std::string text(const char* name) const override { return values_[name].cast<std::string>(); }
  Pair pair(const char* name) const override {
    const auto [h, w] = values_[name].cast<std::pair<Index, Index>>();
    return {h, w};
  }

 private:
  const py::dict& values_;
};

Tensors make_tensors(const std::vector<void*>& addresses) {
  Tensors tensors;
  for (std::size_t i = 0; i < addresses.size(); ++i) tensors.addresses.at(i) = addresses[i];
  return tensors;
}

class PlanKernel final : public NativeKernel {
 public:
  explicit PlanKernel(PlanPtr plan) : plan_(std::move(plan)) {}

  const std::shared_ptr<const Plan>& plan() const { return plan_; }

  void launch(const std::vector<void*>& addresses, const LaunchContext& context) const override {
    plan_->run(make_tensors(addresses), ParallelContext(context.thread_count));
  }

 private:
  std::shared_ptr<const Plan> plan_;
};

class PreparationKernel final : public NativeKernel {
 public:
  explicit PreparationKernel(std::shared_ptr<const Plan> plan) : plan_(std::move(plan)) {}

  void launch(const std::vector<void*>& addresses, const LaunchContext& context) const override {
    const Tensors tensors = make_tensors(addresses);
    const float* const prepared = tensors.get<float>(ForwardOperand::kPrepared);
    prefer_huge_pages(reinterpret_cast<std::uintptr_t>(prepared),
                      plan_->get_prepared_size() * sizeof(float));
    plan_->prepare(tensors, ParallelContext(context.thread_count));
  }

 private:
  std::shared_ptr<const Plan> plan_;
};

// For a kernel from `make_plan`: the kernel that prepares its weights, and the floats it writes.
py::tuple make_preparation(const py::capsule& kernel) {
  const auto& plan = dynamic_cast<const PlanKernel&>(*kernel.get_pointer<NativeKernel>()).plan();
  return py::make_tuple(make_kernel_capsule(std::make_unique<PreparationKernel>(plan)),
                        plan->get_prepared_size());
}

py::capsule make_plan(const std::string& name, const std::string& isa, const py::dict& options) {
  for (const Factory& factory : kFactories) {
    if (factory.name == name && factory.isa == isa && processor_runs(isa)) {
      return make_kernel_capsule(std::make_unique<PlanKernel>(factory.make(DictOptions(options))));
    }
  }
  throw std::invalid_argument("there is no plan " + name + " for " + isa + " on this machine");
}

py::capsule make_batch_tiled_kernel(const std::vector<py::object>& launches,
                                    const std::vector<py::object>& last_launches,
                                    std::vector<Index> tile_strides, Index tile_count,
                                    Index scratch_bytes) {
  return make_kernel_capsule(std::make_unique<BatchTiledKernel>(
      std::vector<Launch>(launches.begin(), launches.end()),
      std::vector<Launch>(last_launches.begin(), last_launches.end()), std::move(tile_strides),
      tile_count, scratch_bytes));
}

}  // namespace
}  // namespace fastcnn

PYBIND11_MODULE(_cpu, module) {
  using namespace fastcnn;
  module.def("supported_isas", supported_isas);
  module.def("make_plan", make_plan);
  module.def("make_preparation", make_preparation);
  module.def("make_batch_tiled_kernel", make_batch_tiled_kernel);
  module.def("l2_bytes", get_l2_bytes);
}
