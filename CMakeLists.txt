cmake_minimum_required(VERSION 3.24)
project(radioformer_fast LANGUAGES NONE)
option(RADIOFORMER_CUDA "Build the CUDA kernels where nvcc exists" ON)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 17)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_FOUND)
  message(WARNING "No C++ compiler or no Python headers: skipping the extension.")
  return()
endif()

if(RADIOFORMER_CUDA)
  check_language(CUDA)
endif()
if(RADIOFORMER_CUDA AND CMAKE_CUDA_COMPILER)
  # Explicit, because the build machine may have no GPU. Newer GPUs use the PTX of the last one.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real 90)
  endif()
  enable_language(CUDA)
endif()

add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-Wall;-fno-math-errno;-fno-trapping-math>")
include_directories(csrc)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
endif()

find_package(pybind11 CONFIG REQUIRED)
# NO_EXTRAS: link-time optimization would mix files built for different instruction sets.
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp csrc/cpu/bindings.cpp csrc/physics/bindings.cpp
                    csrc/physics/scalar_kernels.cpp csrc/sampling/points.cpp)
# No contraction into fused multiply-adds: a simulation must have the same bits on every device.
set_source_files_properties(csrc/physics/scalar_kernels.cpp csrc/cpu/physics_kernels.cpp PROPERTIES COMPILE_OPTIONS
                            "$<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-ffp-contract=off>")
set_source_files_properties(csrc/physics/cuda_kernels.cu csrc/physics/propagation.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

# The CPU backend, once for each instruction set. It uses GCC's vector extensions; GCC 11 added AVX-VNNI.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
   AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 11)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx_vnni ${avx2} -mavxvnni)
  set(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  set(avx512_bf16 ${avx512_vnni} -mavx512bf16)
  # The arithmetic of avx512_bf16 in AVX2 instructions, to measure and test its error on any processor.
  set(avx2_emulated ${avx2} -DRADIOFORMER_EMULATED)
  foreach(isa avx2 avx_vnni avx512_vnni avx512_bf16 avx2_emulated)
    add_library(${isa} OBJECT csrc/cpu/kernels.cpp)
    set_target_properties(${isa} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    if(isa MATCHES "^(avx2|avx512_vnni)$")  # the physics kernels need one build for each vector width
      target_sources(${isa} PRIVATE csrc/cpu/physics_kernels.cpp)
    endif()
    target_compile_definitions(${isa} PRIVATE ISA=${isa})
    # GCC 12's own AVX-512 headers trigger the two disabled warnings.
    target_compile_options(${isa} PRIVATE ${${isa}} -ffp-contract=fast -Wno-uninitialized -Wno-maybe-uninitialized)
    target_link_libraries(_C PRIVATE ${isa})
  endforeach()
  target_compile_definitions(_C PRIVATE RADIOFORMER_X86)
endif()

if(CMAKE_CUDA_COMPILER_LOADED)
  target_sources(_C PRIVATE csrc/sampling/points.cu csrc/physics/cuda_kernels.cu csrc/physics/propagation.cu)
  target_compile_definitions(_C PRIVATE RADIOFORMER_CUDA)
  set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
endif()
