// Where K and V come from: as they lie, or from a cache of pages.
//
// An entry point that takes both adds PAGE_PARAMETERS to ATTENTION_PARAMETERS, builds its problem
// with SOURCE_PROBLEM, and launches its kernel through launch_on_source.
#pragma once

#include "../paged/pages.cuh"
#include "varlen.cuh"

#if PAGED
#include "../paged/launch.cuh"
#else
#define PAGE_PARAMETERS
#define SOURCE_PROBLEM ATTENTION_PROBLEM

namespace attention {

template <typename Launch>
cudaError_t launch_on_source(const Problem& problem, cudaStream_t stream, const Launch& launch) {
  VORTEX_TRY(launch_offset_check(problem, stream));
  return launch();
}

}  // namespace attention
#endif
