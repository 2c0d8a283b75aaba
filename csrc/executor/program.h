// Runs a list of instructions over slots, each of which holds a tensor.
#pragma once

#include <algorithm>
#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "../common/kernel.h"
#include "tensor_reader.h"
#include "thread_scratch.h"

namespace fastcnn {

// A call of a Python callable: an allocator, a torch operator, or a Triton or cuDNN kernel.
struct Callback {
  py::object function;
  std::vector<int> argument_slots;  // Launch::kNoSlot passes None.
  // The function returns a tensor for `int`, and a tuple for a vector. kNoSlot discards a result.
  std::variant<int, std::vector<int>> result_slots;
};

// Consecutive launches. They run without the GIL, after one read of each slot's address.
struct LaunchSequence {
  std::vector<Launch> launches;
  std::vector<int> slots;  // Those of the operands, each once.

  void append(Launch launch) {
    for (const auto& [slot, offset] : launch.operands()) {
      if (slot >= 0 && std::find(slots.begin(), slots.end(), slot) == slots.end())
        slots.push_back(slot);
    }
    launches.push_back(std::move(launch));
  }
};

struct Instruction {
  std::variant<LaunchSequence, Callback> operation;
  std::vector<int> released_slots;  // Their last use is this instruction.
};

class Program {
 public:
  // Inputs take the first slots. `get_thread_count` is given for the CPU, `get_stream` for a GPU.
  Program(TensorReader reader, std::vector<Instruction> instructions, int slot_count,
          std::size_t input_count, std::vector<int> output_slots, py::object get_thread_count,
          py::object get_stream, std::size_t scratch_bytes)
      : reader_(reader),
        instructions_(std::move(instructions)),
        slot_count_(slot_count),
        input_count_(input_count),
        output_slots_(std::move(output_slots)),
        get_thread_count_(std::move(get_thread_count)),
        get_stream_(std::move(get_stream)),
        scratch_bytes_(scratch_bytes) {}

  // Empties `inputs`, so that each input is freed after its last use if nothing else holds it.
  py::tuple run(const py::list& inputs) const {
    if (inputs.size() != input_count_) {
      throw py::value_error("expected " + std::to_string(input_count_) + " inputs, got " +
                            std::to_string(inputs.size()));
    }
    ThreadScratch scratch(scratch_bytes_);
    State state{std::vector<py::object>(slot_count_), std::vector<std::byte*>(slot_count_),
                scratch.data()};
    for (std::size_t i = 0; i < input_count_; ++i) state.slots[i] = inputs[i];
    PyList_SetSlice(inputs.ptr(), 0, input_count_, nullptr);

    for (const Instruction& instruction : instructions_) {
      std::visit([&](const auto& operation) { execute(operation, state); }, instruction.operation);
      for (const int slot : instruction.released_slots) state.slots[slot] = py::object();
    }
    return state.gather(output_slots_);
  }

 private:
  static constexpr int kScratchSlot = -3;

  struct State {
    std::vector<py::object> slots;
    std::vector<std::byte*> slot_addresses;
    std::byte* scratch;
    std::vector<void*> addresses{};
    std::optional<LaunchContext> context{};

    py::tuple gather(const std::vector<int>& indices) const {
      py::tuple tensors(indices.size());
      for (std::size_t i = 0; i < indices.size(); ++i) {
        PyObject* tensor = indices[i] == Launch::kNoSlot ? Py_None : slots[indices[i]].ptr();
        PyTuple_SET_ITEM(tensors.ptr(), i, Py_NewRef(tensor));
      }
      return tensors;
    }
  };

  LaunchContext get_context() const {
    if (get_stream_.is_none()) return {std::max(get_thread_count_().cast<int>(), 1), nullptr};
    return {1, reinterpret_cast<void*>(get_stream_().cast<std::uintptr_t>())};
  }

  void execute(const LaunchSequence& sequence, State& state) const {
    if (!state.context) state.context = get_context();
    for (const int slot : sequence.slots) {
      state.slot_addresses[slot] = reader_.get_address(state.slots[slot]);
    }
    // A GPU launch returns at once, so only CPU kernels release the GIL.
    std::optional<py::gil_scoped_release> release;
    if (get_stream_.is_none()) release.emplace();
    for (const Launch& launch : sequence.launches) {
      launch.resolve_operands(state.addresses, [&](int slot) {
        return slot == kScratchSlot ? state.scratch : state.slot_addresses[slot];
      });
      launch.kernel().launch(state.addresses, *state.context);
    }
  }

  void execute(const Callback& callback, State& state) const {
    const py::tuple arguments = state.gather(callback.argument_slots);
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_Call(callback.function.ptr(), arguments.ptr(), nullptr));
    if (!result) throw py::error_already_set();
    if (const int* slot = std::get_if<int>(&callback.result_slots)) {
      if (*slot != Launch::kNoSlot) state.slots[*slot] = result;
      return;
    }
    const py::tuple results(result);
    const auto& slots = std::get<std::vector<int>>(callback.result_slots);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (slots[i] != Launch::kNoSlot) state.slots[slots[i]] = results[i];
    }
  }

  TensorReader reader_;
  std::vector<Instruction> instructions_;
  int slot_count_;
  std::size_t input_count_;
  std::vector<int> output_slots_;
  py::object get_thread_count_, get_stream_;
  std::size_t scratch_bytes_;
};

}  // namespace fastcnn
