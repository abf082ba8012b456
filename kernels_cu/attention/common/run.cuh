// Neighbouring values that are read or written with one instruction.
#pragma once

namespace attention {

template <typename Element, int Count>
struct alignas(Count * sizeof(Element)) Run {
  Element values[Count];
};

}  // namespace attention
