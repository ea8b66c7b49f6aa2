// What a kernel sees of the threads that threads.cpp runs.
#pragma once

struct ThreadIndex { unsigned x; };

extern "C" {
extern ThreadIndex threadIdx, blockIdx, gridDim;
void __syncthreads();
}
