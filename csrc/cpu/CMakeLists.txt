# One library per instruction set, from the same source. Separate libraries cannot share an inline
# function, so code for one instruction set never runs in place of another's.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM" OR MSVC)
  message(WARNING "The CPU kernels need GCC or Clang: natten will use its portable back end.")
  return()
endif()

include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)

# torch's Linux wheels use GCC's OpenMP runtime, and then the kernels share torch's threads. A second
# runtime would compete with it, or abort on macOS, so other builds start threads of their own.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP COMPONENTS CXX)
endif()
if(NOT OpenMP_CXX_FOUND)
  find_package(Threads REQUIRED)
endif()

set(NATTEN_CPU_ONLY "" CACHE STRING "Build only these instruction sets, separated by semicolons")
set(NATTEN_CPU_EMULATE "" CACHE FILEPATH "For tests: a header that implements AVX-512 on top of AVX2")

function(natten_cpu_library instruction_set)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;DEFINES;FLAGS")
  if(NATTEN_CPU_ONLY AND NOT instruction_set IN_LIST NATTEN_CPU_ONLY)
    return()
  endif()
  if(NATTEN_CPU_EMULATE AND instruction_set MATCHES "avx512")
    set(ARG_FLAGS ${avx2} -Wno-psabi)
    list(APPEND ARG_DEFINES NATTEN_EMULATE="${NATTEN_CPU_EMULATE}")
  elseif(ARG_FLAGS)
    list(GET ARG_FLAGS -1 newest_flag)
    check_cxx_compiler_flag(${newest_flag} NATTEN_COMPILES_${instruction_set})
    if(NOT NATTEN_COMPILES_${instruction_set})
      return()
    endif()
  endif()
  set(target natten_cpu_${instruction_set})
  add_library(${target} MODULE library.cpp ${ARG_SOURCES})
  target_compile_definitions(${target} PRIVATE NATTEN_INSTRUCTION_SET="${instruction_set}" ${ARG_DEFINES})
  # The loops are vectorised by hand. Contraction stays off so that the source decides every rounding.
  target_compile_options(${target} PRIVATE ${ARG_FLAGS} -O2 -fno-fast-math -ffp-contract=off -fno-tree-vectorize)
  # Keeps GCC from putting interleaved chains of instructions back one after the other.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  target_link_libraries(${target} PRIVATE $<IF:$<BOOL:${OpenMP_CXX_FOUND}>,OpenMP::OpenMP_CXX,Threads::Threads>)
  set_target_properties(${target} PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
  install(TARGETS ${target} LIBRARY DESTINATION natten/_lib)
endfunction()

natten_cpu_library(generic SOURCES features.cpp)

# Ask the compiler: the host's processor is not the target's in a cross build.
check_cxx_symbol_exists(__x86_64__ "" NATTEN_X86_64)
check_cxx_symbol_exists(__aarch64__ "" NATTEN_AARCH64)
if(NATTEN_X86_64)
  set(avx2 -mfma -mf16c -mbmi -mbmi2 -mavx2)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  natten_cpu_library(avx2 DEFINES NATTEN_AVX2 FLAGS ${avx2})
  natten_cpu_library(avx512 DEFINES NATTEN_AVX512 FLAGS ${avx512})
  natten_cpu_library(avx512bf16 DEFINES NATTEN_AVX512 NATTEN_AVX512BF16 FLAGS ${avx512} -mavx512bf16)
elseif(NATTEN_AARCH64)
  natten_cpu_library(neon DEFINES NATTEN_NEON)
endif()
