// Injected faults, which the sanitized build must report.
#include <limits>

#include "runtime/runtime.h"

using fastcnn::Scratch;

extern "C" {

// The scratch has 16 floats, plus 16 that a vector may overrun. A larger block was just freed.
int touch_scratch(int index) {
  {
    Scratch<float> larger(4096);
  }
  const Scratch<float> scratch(16);
  return scratch[index] != scratch[index];
}

int add_to_int_max(int value) { return std::numeric_limits<int>::max() + value; }
}
