#include "common/activation.cuh"

std::vector<const char*> fastcnn::list_activation_names() {
#define FASTCNN_NAME(name, output, input_gradient) #name,
  return {"none", FASTCNN_ACTIVATIONS(FASTCNN_NAME)};
#undef FASTCNN_NAME
}
