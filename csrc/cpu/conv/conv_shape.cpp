#include "conv/conv_shape.h"

#include <stdexcept>

namespace fastcnn::FASTCNN_ISA {
namespace {

Epilogue parse_epilogue(const std::string& name) {
  if (name == "none") return Epilogue::kNone;
  if (name == "relu") return Epilogue::kRelu;
  if (name == "max") return Epilogue::kMax;
  if (name == "avg") return Epilogue::kAverage;
  if (name == "sum") return Epilogue::kSum;
  throw std::invalid_argument(
      "Expected option 'epilogue' to be none, relu, max, avg or sum, but got '" + name + "'.");
}

Index get_output_size(const ConvShape& shape, Index Pair::* axis) {
  const Index padded = shape.input_size.*axis + 2 * shape.padding.*axis;
  return ((padded - shape.get_receptive_field(axis)) / shape.stride.*axis + 1) /
         shape.get_pool_size();
}

}  // namespace

ConvShape::ConvShape(const Options& options)
    : batch_size(options.integer("batch_size")),
      in_channels(options.integer("in_channels")),
      out_channels(options.integer("out_channels")),
      groups(options.integer("groups")),
      input_size(options.pair("input_size")),
      kernel_size(options.pair("kernel_size")),
      stride(options.pair("stride")),
      padding(options.pair("padding")),
      dilation(options.pair("dilation")),
      epilogue(parse_epilogue(options.text("epilogue"))),
      input_channels_last(options.flag("input_channels_last")),
      weight_channels_last(options.flag("weight_channels_last")),
      output_channels_last(options.flag("output_channels_last")) {
  output_size = {get_output_size(*this, &Pair::h), get_output_size(*this, &Pair::w)};
}

}  // namespace fastcnn::FASTCNN_ISA
