// All that only a GPU compiler understands. The tests replace this one file to run the kernels on a CPU.
// It includes nothing, so a server needs NVRTC but none of the toolkit's headers.
#pragma once

#define DEVICE __device__ __forceinline__
#define DEVICE_CALL __device__ __noinline__

// Lets a kernel take the address of its parameter without each thread copying it.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

#define KERNEL(parameter) extern "C" __global__ void __launch_bounds__(BLOCK) run(const IN_PLACE parameter)

DEVICE float half_bits_to_float(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE unsigned short to_half_bits(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

DEVICE unsigned short to_half_bits(double x) {
    unsigned short bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
    return bits;
}
