// Macros for code that compiles for both the host and a CUDA device.
#pragma once

#if defined(__CUDACC__)
#define HOST_DEVICE __host__ __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#elif defined(__GNUC__) && !defined(__NO_INLINE__)  // -fno-inline keeps sanitizer builds quick
#define HOST_DEVICE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#else
#define HOST_DEVICE inline
#define UNROLL
#endif
