#pragma once

#include <cstdint>
#include <cstring>

#include "narrowbit/format.h"

namespace narrowbit::cpu {

/// Transposes `rows` x `columns` words of 32 bits, both multiples of 4. Pitches are in bytes.
/// Compilers do not find these shuffles themselves; every vector unit has them at this width.
NARROWBIT_INLINE void transpose_words(const void* from, int64_t from_pitch, void* to,
                                      int64_t to_pitch, int64_t rows, int64_t columns) {
  using Quad [[gnu::vector_size(16)]] = uint32_t;
  for (int64_t column = 0; column < columns; column += 4) {
    for (int64_t row = 0; row < rows; row += 4) {
      const auto load = [&](int i) {
        Quad quad;
        std::memcpy(&quad, static_cast<const char*>(from) + (row + i) * from_pitch + column * 4,
                    16);
        return quad;
      };
      const auto store = [&](int i, Quad quad) {
        std::memcpy(static_cast<char*>(to) + (column + i) * to_pitch + row * 4, &quad, 16);
      };
      const auto low = [](Quad a, Quad b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
      const auto high = [](Quad a, Quad b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
      const Quad a = load(0);
      const Quad b = load(1);
      const Quad c = load(2);
      const Quad d = load(3);
      store(0, low(low(a, c), low(b, d)));
      store(1, high(low(a, c), low(b, d)));
      store(2, low(high(a, c), high(b, d)));
      store(3, high(high(a, c), high(b, d)));
    }
  }
}

}  // namespace narrowbit::cpu
