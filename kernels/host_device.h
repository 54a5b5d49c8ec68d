#pragma once

// Marks code that nvcc compiles for the GPU, and that the CPU runs too.
#ifdef __CUDACC__
#define RDMAD_HOST_DEVICE __host__ __device__ __forceinline__
#define RDMAD_UNROLL _Pragma("unroll")
#define RDMAD_NO_UNROLL _Pragma("unroll 1")
#else
#define RDMAD_HOST_DEVICE inline
#define RDMAD_UNROLL
#define RDMAD_NO_UNROLL
#endif
