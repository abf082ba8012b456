// Stands in for <torch/extension.h>, in a small share of its compile time. A name here behaves as
// torch's does, or is left out: a source that needs more is built with torch's own headers.
#pragma once

// What sources take for granted, because torch's headers bring it along. Without <math.h> and
// <stdlib.h>, `abs` of a float would quietly be that of an int.
#include <math.h>
#include <stdlib.h>

#include <cassert>
#include <cfloat>
#include <climits>
#include <cstdio>
#include <cstring>
#include <limits>

#include "dispatch.cuh"
#include "functions.cuh"

namespace vortex_lean::cuda {}  // namespace vortex_lean::cuda

namespace c10 {
using namespace vortex_lean;
}
namespace at {
using namespace vortex_lean;
}
namespace torch {
using namespace vortex_lean;
}
