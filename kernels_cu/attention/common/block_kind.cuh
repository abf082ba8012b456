// What a mask does to one block of keys, for all the rows of one tile.
#pragma once

#include <cstdint>

namespace attention {

enum BlockKind : uint8_t {
  kHidden = 0,      // no score counts
  kHasVisible = 1,  // alone: the mask changes nothing here
  kNeedsMask = 2,   // some score is hidden or biased
};

}  // namespace attention
