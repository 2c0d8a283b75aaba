// The fragment layouts are those of the PTX ISA, where a lane is 4 * groupID + threadID_in_group.
#include "warp_instructions.h"

#include "scheduler.h"

namespace emulator {
namespace {

// Gives each lane every lane's `value`.
template <typename T>
auto gather(const T& value) {
  static_assert(sizeof(T) <= sizeof(LaneSlot));
  return [slots = gather_lanes(&value, sizeof value)](unsigned lane) -> const T& {
    return *reinterpret_cast<const T*>(slots[lane]);
  };
}

// Element `index` of registers that hold two each, the first in the low half.
uint32_t get_element(const uint32_t* registers, unsigned index) {
  return registers[index / 2] >> 16 * (index % 2) & 0xffff;
}

float decode(HalfFormat format, uint32_t bits) {
  if (format == HalfFormat::bf16) return __builtin_bit_cast(float, bits << 16);
  const uint32_t sign = bits >> 15 << 31, fields = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __builtin_bit_cast(float, sign | 0x7f800000 | fields);
  return __builtin_bit_cast(float, sign | fields) * 0x1p112f;  // Corrects the exponent's bias.
}

float truncate_to_tf32(float value) {
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & 0xffffe000u);
}

}  // namespace

// Lanes 8i to 8i + 7 supply the rows of matrix i. Register i of a lane receives two elements of
// that matrix: row groupID, from column 2 * threadID_in_group. With .trans, rows and columns swap.
void distribute_matrices(uint32_t (&registers)[4], const uint32_t (&row)[4], bool is_transposed) {
  const auto get_row = gather(row);
  const unsigned group = get_lane() / 4, first = get_lane() % 4 * 2;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    const auto get = [&](unsigned i) {
      return is_transposed ? get_element(get_row(8 * matrix + i), group)
                           : get_element(get_row(8 * matrix + group), i);
    };
    registers[matrix] = get(first) | get(first + 1) << 16;
  }
}

// With g = groupID and t = threadID_in_group, element i of a lane's fragment is
//   A(g + 8 * (i / 2 % 2), 2t + i % 2 + 8 * (i / 4)),
//   B(2t + i % 2 + 8 * (i / 2), g), and
//   C(g + 8 * (i / 2), 2t + i % 2).
void multiply_m16n8k16(HalfFormat format, float (&c)[4], const uint32_t (&a)[4],
                       const uint32_t (&b)[2]) {
  struct Fragments {
    uint32_t a[4], b[2];
  };
  const auto get_fragments = gather(Fragments{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const unsigned g = get_lane() / 4, first_column = get_lane() % 4 * 2;
  float a_rows[2][16], b_columns[2][16];  // Rows g and g + 8, and this lane's two columns.
  for (unsigned t = 0; t < 4; ++t) {
    for (unsigned i = 0; i < 8; ++i) {
      a_rows[i / 2 % 2][2 * t + i % 2 + 8 * (i / 4)] =
          decode(format, get_element(get_fragments(4 * g + t).a, i));
    }
    for (unsigned column = 0; column < 2; ++column) {
      for (unsigned i = 0; i < 4; ++i) {
        b_columns[column][2 * t + i % 2 + 8 * (i / 2)] =
            decode(format, get_element(get_fragments(4 * (first_column + column) + t).b, i));
      }
    }
  }
  for (unsigned i = 0; i < 4; ++i) {
    for (unsigned k = 0; k < 16; ++k) c[i] += a_rows[i / 2][k] * b_columns[i % 2][k];
  }
}

}  // namespace emulator

unsigned __ballot_sync(unsigned mask, bool predicate) {
  if (mask != 0xffffffffu) emulator::abort_launch("the emulator takes only whole-warp masks");
  const auto get_vote = emulator::gather(uint32_t{predicate});
  unsigned votes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) votes |= get_vote(lane) << lane;
  return votes;
}

// Lane 4g + t holds A(g, t), A(g + 8, t), A(g, t + 4), A(g + 8, t + 4); B(t, g), B(t + 4, g);
// and C(g, 2t), C(g, 2t + 1), C(g + 8, 2t), C(g + 8, 2t + 1).
void mma_tf32(float (&acc)[4], const float (&a)[4], const float (&b)[2]) {
  using namespace emulator;
  struct Fragments {
    float a[4], b[2];
  } fragments;
  for (int i = 0; i < 4; ++i) fragments.a[i] = truncate_to_tf32(a[i]);
  for (int i = 0; i < 2; ++i) fragments.b[i] = truncate_to_tf32(b[i]);
  const auto get_fragments = gather(fragments);
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned group = get_lane() / 4, column = get_lane() % 4 * 2 + i % 2;
    for (unsigned k = 0; k < 8; ++k) {
      acc[i] += get_fragments(4 * group + k % 4).a[k / 4 * 2 + i / 2] *
                get_fragments(4 * column + k % 4).b[k / 4];
    }
  }
}
