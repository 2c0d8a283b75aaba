// Serializes all that an execution plan assumes of its arguments into a key for the plan cache.
#pragma once

#include <string>

#include "tensor_reader.h"

namespace fastcnn {

class Guard {
 public:
  Guard(TensorReader reader, py::type tensor_type, py::type parameter_type)
      : reader_(reader),
        tensor_type_(std::move(tensor_type)),
        parameter_type_(std::move(parameter_type)) {}

  // Returns bytes, or None if a value is neither a plain strided tensor nor a built-in constant.
  py::object get_signature(py::handle values) const {
    std::string signature;
    signature.reserve(1024);
    if (append_value(signature, values.ptr(), kMaxNesting)) return py::bytes(signature);
    PyErr_Clear();
    return py::none();
  }

 private:
  static constexpr int kMaxNesting = 8;

  template <class... Fields>
  static void append_fields(std::string& signature, const Fields&... fields) {
    (signature.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  }

  // Each type has its own tag, because torch treats 1, 1.0 and True differently.
  bool append_value(std::string& signature, PyObject* value, int nesting) const {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    if (type == tensor_type_.ptr() || type == parameter_type_.ptr()) {
      return append_tensor(signature, value);
    }
    if (value == Py_None || PyBool_Check(value)) {
      append_fields(signature, value == Py_None ? 'N' : value == Py_True ? 'T' : 'F');
    } else if (PyLong_CheckExact(value)) {
      const long long number = PyLong_AsLongLong(value);
      if (number == -1 && PyErr_Occurred()) return false;
      append_fields(signature, 'i', number);
    } else if (PyFloat_CheckExact(value)) {
      append_fields(signature, 'f', PyFloat_AS_DOUBLE(value));
    } else if (PyUnicode_CheckExact(value)) {
      Py_ssize_t length;
      const char* text = PyUnicode_AsUTF8AndSize(value, &length);
      if (!text) return false;
      append_fields(signature, 's', length);
      signature.append(text, length);
    } else if (nesting > 0 && (PyTuple_CheckExact(value) || PyList_CheckExact(value))) {
      append_fields(signature, '(');
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        const auto item = py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(value, i));
        if (!append_value(signature, item.ptr(), nesting - 1)) return false;
      }
      append_fields(signature, ')');
    } else {
      return false;
    }
    return true;
  }

  bool append_tensor(std::string& signature, py::handle tensor) const {
    TensorView view;
    // The memory of a lazily negated tensor, or of an unallocated zero, does not hold its values.
    if (!reader_.read(tensor, view) || !view.data) return false;
    const auto is_negated =
        py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), is_neg_.ptr()));
    if (is_negated.ptr() != Py_False) return false;
    const bool requires_grad = py::getattr(tensor, requires_grad_).ptr() == Py_True;
    append_fields(signature, 't', requires_grad, view.device_type, view.device_index, view.dtype,
                  view.rank);
    for (int axis = 0; axis < view.rank; ++axis) {
      append_fields(signature, view.shape[axis], view.strides[axis]);
    }
    return true;
  }

  static py::object intern(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  TensorReader reader_;
  py::type tensor_type_, parameter_type_;
  py::object is_neg_ = intern("is_neg"), requires_grad_ = intern("requires_grad");
};

}  // namespace fastcnn
