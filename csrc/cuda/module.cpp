// fastcnn._cuda: the kernels' Python bindings. It does not link against torch.
//
// An op binds a struct of sizes and options, and launchers `void f(Target, const Struct&, ...)`:
//
//   bind_struct<PoolShape>(module, "PoolShape").FIELD(PoolShape, batch).FIELD(...);
//   bind_launcher(module, "pool_forward", pool_forward);
#include <pybind11/pybind11.h>

#include <cstdint>

#include "common/activation.h"
#include "common/runtime.h"
#include "conv/conv.h"
#include "conv/depthwise.h"
#include "dropout/dropout.h"
#include "gemm/linear.h"
#include "loss/loss.h"
#include "native_kernel.h"
#include "norm/norm.h"
#include "pool/pool.h"

namespace py = pybind11;

namespace fastcnn {
namespace {

#define FIELD(Struct, name) def_readwrite(#name, &Struct::name)

template <typename Struct>
py::class_<Struct> bind_struct(py::module_& module, const char* name) {
  return py::class_<Struct>(module, name, py::module_local()).def(py::init<>());
}

// Returns `tensor`, or a copy if its address is not a multiple of 16. It is native so that the
// check costs a plan no Python frame.
py::object align_tensor(py::object tensor) {
  return tensor.attr("data_ptr")().cast<uintptr_t>() % 16 ? tensor.attr("clone")() : tensor;
}

void bind_activation(py::module_& module) {
  py::enum_<Activation> activations(module, "Activation", py::module_local());
  int value = 0;
  for (const char* name : list_activation_names()) activations.value(name, Activation{value++});
}

void bind_conv(py::module_& module) {
  py::enum_<Epilogue>(module, "Epilogue", py::module_local())
      .value("none", Epilogue::none)
      .value("relu", Epilogue::relu)
      .value("max", Epilogue::max)
      .value("avg", Epilogue::avg)
      .value("sum", Epilogue::sum);
  bind_struct<ConvAxis>(module, "ConvAxis")
      .FIELD(ConvAxis, input_size)
      .FIELD(ConvAxis, kernel_size)
      .FIELD(ConvAxis, stride)
      .FIELD(ConvAxis, padding)
      .FIELD(ConvAxis, dilation)
      .FIELD(ConvAxis, output_size);
  bind_struct<ConvShape>(module, "ConvShape")
      .FIELD(ConvShape, dtype)
      .FIELD(ConvShape, tf32)
      .FIELD(ConvShape, batch_size)
      .FIELD(ConvShape, in_channels)
      .FIELD(ConvShape, out_channels)
      .FIELD(ConvShape, rows)
      .FIELD(ConvShape, columns)
      .FIELD(ConvShape, epilogue)
      .FIELD(ConvShape, input_channels_last)
      .FIELD(ConvShape, weight_channels_last)
      .FIELD(ConvShape, output_channels_last)
      .FIELD(ConvShape, grad_channels_last)
      .FIELD(ConvShape, feeds_batch_norm);
  bind_struct<ConvBudget>(module, "ConvBudget")
      .FIELD(ConvBudget, multiprocessor_count)
      .FIELD(ConvBudget, shared_bytes)
      .FIELD(ConvBudget, resident_blocks)
      .FIELD(ConvBudget, half_tiles);
  bind_struct<DirectConv>(module, "DirectConv")
      .FIELD(DirectConv, forward_fits)
      .FIELD(DirectConv, input_gradient_fits)
      .FIELD(DirectConv, weight_gradient_fits)
      .FIELD(DirectConv, workspace_floats)
      .FIELD(DirectConv, moments_per_channel);
  bind_struct<FoldedNorm>(module, "FoldedNorm")
      .FIELD(FoldedNorm, eps)
      .FIELD(FoldedNorm, activation)
      .FIELD(FoldedNorm, negative_slope);
  module.def("plan_direct_conv", plan_direct_conv);
  module.def("get_conv_epilogue_workspace_floats", get_conv_epilogue_workspace_floats);
  bind_launcher(module, "conv_forward", conv_forward);
  bind_launcher(module, "conv_bn_inference_forward", conv_bn_inference_forward);
  bind_launcher(module, "conv_backward", conv_backward);
  bind_launcher(module, "conv_epilogue_forward", conv_epilogue_forward);
  bind_launcher(module, "conv_epilogue_backward", conv_epilogue_backward);
  module.def("get_depthwise_workspace_floats", get_depthwise_workspace_floats);
  bind_launcher(module, "depthwise_forward", depthwise_forward);
  bind_launcher(module, "depthwise_backward", depthwise_backward);
}

void bind_linear(py::module_& module) {
  bind_struct<LinearShape>(module, "LinearShape")
      .FIELD(LinearShape, dtype)
      .FIELD(LinearShape, tf32)
      .FIELD(LinearShape, relu)
      .FIELD(LinearShape, batch_size)
      .FIELD(LinearShape, in_features)
      .FIELD(LinearShape, out_features)
      .FIELD(LinearShape, tile);
  bind_struct<LinearPlan>(module, "LinearPlan")
      .FIELD(LinearPlan, forward_workspace_floats)
      .FIELD(LinearPlan, backward_workspace_floats);
  module.def("plan_linear", plan_linear);
  bind_launcher(module, "linear_forward", linear_forward);
  bind_launcher(module, "linear_backward", linear_backward);
}

void bind_dropout(py::module_& module) {
  bind_struct<DropoutShape>(module, "DropoutShape")
      .FIELD(DropoutShape, dtype)
      .FIELD(DropoutShape, images)
      .FIELD(DropoutShape, pixels)
      .FIELD(DropoutShape, channels)
      .FIELD(DropoutShape, threshold)
      .FIELD(DropoutShape, scale);
  bind_launcher(module, "apply_dropout", apply_dropout);
}

void bind_runtime(py::module_& module) {
  py::enum_<Dtype>(module, "Dtype", py::module_local())
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  module.def("probe_device", probe_device);
  module.def("supports_half_tiles", supports_half_tiles);
  module.def("align_tensor", align_tensor);
}

void bind_pool(py::module_& module) {
  py::enum_<PoolMethod>(module, "PoolMethod", py::module_local())
      .value("global", PoolMethod::global)
      .value("vectors", PoolMethod::vectors)
      .value("staged", PoolMethod::staged)
      .value("any_size", PoolMethod::any_size);
  bind_struct<PoolAxis>(module, "PoolAxis")
      .FIELD(PoolAxis, input_size)
      .FIELD(PoolAxis, output_size)
      .FIELD(PoolAxis, kernel_size)
      .FIELD(PoolAxis, stride)
      .FIELD(PoolAxis, padding)
      .FIELD(PoolAxis, dilation);
  bind_struct<PoolShape>(module, "PoolShape")
      .FIELD(PoolShape, dtype)
      .FIELD(PoolShape, method)
      .FIELD(PoolShape, max_shared_bytes)
      .FIELD(PoolShape, images)
      .FIELD(PoolShape, images_per_launch)
      .FIELD(PoolShape, rows)
      .FIELD(PoolShape, columns)
      .FIELD(PoolShape, channels)
      .FIELD(PoolShape, is_max)
      .FIELD(PoolShape, relu)
      .FIELD(PoolShape, count_include_pad)
      .FIELD(PoolShape, divisor);
  module.def("is_pool_method_supported", is_pool_method_supported);
  bind_launcher(module, "pool_forward", pool_forward);
  bind_launcher(module, "pool_backward", pool_backward);
}

void bind_norm(py::module_& module) {
  py::enum_<Statistics>(module, "Statistics", py::module_local())
      .value("batch", Statistics::batch_size)
      .value("running", Statistics::running)
      .value("none", Statistics::none);
  bind_struct<NormSchedule>(module, "NormSchedule")
      .FIELD(NormSchedule, threads)
      .FIELD(NormSchedule, row_bytes)
      .FIELD(NormSchedule, blocks_per_multiprocessor)
      .FIELD(NormSchedule, whole_channels);
  bind_struct<NormShape>(module, "NormShape")
      .FIELD(NormShape, dtype)
      .FIELD(NormShape, is_mixed_precision)
      .FIELD(NormShape, outer)
      .FIELD(NormShape, channels)
      .FIELD(NormShape, inner)
      .FIELD(NormShape, statistics)
      .FIELD(NormShape, activation)
      .FIELD(NormShape, negative_slope)
      .FIELD(NormShape, eps)
      .FIELD(NormShape, momentum)
      .FIELD(NormShape, schedule);
  module.def("get_norm_workspace_doubles", get_norm_workspace_doubles);
  bind_launcher(module, "norm_forward", norm_forward);
  bind_launcher(module, "norm_backward", norm_backward);
}

void bind_loss(py::module_& module) {
  py::enum_<Reduction>(module, "Reduction", py::module_local())
      .value("none", Reduction::none)
      .value("mean", Reduction::mean)
      .value("sum", Reduction::sum);
  py::enum_<LossMethod>(module, "LossMethod", py::module_local())
      .value("resident", LossMethod::resident)
      .value("streamed", LossMethod::streamed);
  bind_struct<LossShape>(module, "LossShape")
      .FIELD(LossShape, dtype)
      .FIELD(LossShape, method)
      .FIELD(LossShape, reduction)
      .FIELD(LossShape, batch_size)
      .FIELD(LossShape, positions)
      .FIELD(LossShape, classes)
      .FIELD(LossShape, soft_target)
      .FIELD(LossShape, ignore_index)
      .FIELD(LossShape, smoothing);
  module.attr("LOSS_WORKSPACE_FLOATS") = kLossWorkspaceFloats;
  bind_launcher(module, "loss_forward", loss_forward);
  bind_launcher(module, "loss_backward", loss_backward);
}

}  // namespace
}  // namespace fastcnn

PYBIND11_MODULE(_cuda, module) {
  using namespace fastcnn;
  bind_runtime(module);
  bind_activation(module);
  bind_conv(module);
  bind_linear(module);
  bind_dropout(module);
  bind_pool(module);
  bind_norm(module);
  bind_loss(module);
}
