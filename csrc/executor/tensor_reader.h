// Reads a tensor's address and metadata through DLPack's C exchange API, which torch implements.
// That takes tens of nanoseconds, and needs no link against torch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>

namespace fastcnn {

namespace py = pybind11;

// The memory layout of DLPack 1's DLTensor.
struct TensorView {
  void* data;
  std::int32_t device_type, device_index;
  std::int32_t rank;
  std::uint32_t dtype;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

class TensorReader {
 public:
  explicit TensorReader(const py::capsule& exchange_api)
      : api_(exchange_api.get_pointer<const ExchangeApi>()) {
    if (api_->major_version != 1) throw py::import_error("expected DLPack major version 1");
  }

  // Returns false, with the Python error set, for a tensor that has no strided storage.
  bool read(py::handle tensor, TensorView& view) const {
    return api_->view_python_tensor(tensor.ptr(), &view) == 0;
  }

  std::byte* get_address(py::handle tensor) const {
    TensorView view;
    if (!read(tensor, view)) throw py::error_already_set();
    return static_cast<std::byte*>(view.data) + view.byte_offset;
  }

 private:
  // The leading members of DLPack 1's DLPackExchangeAPI.
  struct ExchangeApi {
    std::uint32_t major_version, minor_version;
    void* previous_version;
    void* managed_tensor_functions[3];
    int (*view_python_tensor)(void* tensor, TensorView* view);
  };

  const ExchangeApi* api_;
};

}  // namespace fastcnn
