// The PTX instructions that a whole warp executes together.
#pragma once

#include <cassert>
#include <cstdint>
#include <type_traits>

struct __half;

namespace emulator {

enum class HalfFormat { f16, bf16 };

void distribute_matrices(uint32_t (&registers)[4], const uint32_t (&row)[4], bool is_transposed);
void multiply_m16n8k16(HalfFormat format, float (&c)[4], const uint32_t (&a)[4],
                       const uint32_t (&b)[2]);

}  // namespace emulator

// vote.sync.ballot.b32
unsigned __ballot_sync(unsigned mask, bool predicate);

// mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
void mma_tf32(float (&acc)[4], const float (&a)[4], const float (&b)[2]);

// mma.sync.aligned.m16n8k16.row.col.f32.{f16.f16, bf16.bf16}.f32
template <typename T>
void mma_half(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  using emulator::HalfFormat;
  multiply_m16n8k16(std::is_same_v<T, __half> ? HalfFormat::f16 : HalfFormat::bf16, c, a, b);
}

// ldmatrix.sync.aligned.m8n8.x4{.trans}.shared.b16. It reads here, where the sanitizers see it.
template <bool kTransposed>
void load_matrices(uint32_t (&registers)[4], const void* address) {
  assert(reinterpret_cast<uintptr_t>(address) % 16 == 0);
  const auto* words = static_cast<const uint32_t*>(address);
  emulator::distribute_matrices(registers, {words[0], words[1], words[2], words[3]}, kTransposed);
}
