// The activations' names, for the Python bindings. activation.cuh defines them.
#pragma once

#include <vector>

namespace fastcnn {

enum class Activation : int;

// Indexed by the value of Activation.
std::vector<const char*> list_activation_names();

}  // namespace fastcnn
