// fastcnn._executor: the per-call path between Python and the kernels of every backend.
#include "guard.h"
#include "program.h"
#include "tensor_pool.h"

namespace fastcnn {
namespace {

// `operation` is a fastcnn.executor.instructions.Launch or Callback.
void append_operation(std::vector<Instruction>& instructions, py::handle operation) {
  if (!py::hasattr(operation, "kernel")) {
    Callback callback{operation.attr("function"),
                      operation.attr("argument_slots").cast<std::vector<int>>(),
                      operation.attr("result_slots").cast<decltype(Callback::result_slots)>()};
    return instructions.push_back({std::move(callback), {}});
  }
  if (instructions.empty() || std::holds_alternative<Callback>(instructions.back().operation)) {
    instructions.push_back({LaunchSequence{}, {}});
  }
  std::get<LaunchSequence>(instructions.back().operation).append(Launch(operation));
}

Program make_program(const py::capsule& exchange_api, const py::list& operations,
                     const std::vector<std::vector<int>>& released_slots, int slot_count,
                     std::size_t input_count, std::vector<int> output_slots,
                     py::object get_thread_count, py::object get_stream,
                     std::size_t scratch_bytes) {
  std::vector<Instruction> instructions;
  for (std::size_t i = 0; i < operations.size(); ++i) {
    append_operation(instructions, operations[i]);
    for (const int slot : released_slots.at(i)) instructions.back().released_slots.push_back(slot);
  }
  return {TensorReader(exchange_api),
          std::move(instructions),
          slot_count,
          input_count,
          std::move(output_slots),
          std::move(get_thread_count),
          std::move(get_stream),
          scratch_bytes};
}

}  // namespace
}  // namespace fastcnn

PYBIND11_MODULE(_executor, module) {
  using namespace fastcnn;
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init(&make_program), py::arg("exchange_api"), py::arg("instructions"),
           py::arg("released_slots"), py::arg("slot_count"), py::arg("input_count"),
           py::arg("output_slots"), py::arg("get_thread_count"), py::arg("get_stream"),
           py::arg("scratch_bytes") = 0)
      .def("run", &Program::run);
  py::class_<Guard>(module, "Guard", py::module_local())
      .def(py::init([](const py::capsule& exchange_api, py::type tensor, py::type parameter) {
        return Guard(TensorReader(exchange_api), tensor, parameter);
      }))
      .def("get_signature", &Guard::get_signature);
  py::class_<TensorPool>(module, "TensorPool", py::module_local())
      .def(py::init<py::object, std::size_t>())
      .def("allocate", &TensorPool::allocate)
      .def("clear", &TensorPool::clear)
      .def("get_total_bytes", &TensorPool::get_total_bytes);
}
