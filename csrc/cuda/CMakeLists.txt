set(NATTEN_CUDA "" CACHE STRING "Build the CUDA kernels: AUTO (where nvcc is found), ON or OFF")
set(wanted "${NATTEN_CUDA}")
if(wanted STREQUAL "")
  set(wanted "$ENV{NATTEN_CUDA}")
endif()
string(TOUPPER "${wanted}" wanted)
if(wanted MATCHES "^(OFF|0|FALSE|NO)$")
  return()
elseif(NOT wanted MATCHES "^(ON|1|TRUE|YES|AUTO|)$")
  message(FATAL_ERROR "NATTEN_CUDA must be AUTO, ON or OFF (or 1 or 0), not '${wanted}'.")
endif()

macro(skip_cuda reason)
  if(wanted MATCHES "^(AUTO|)$")
    message(STATUS "Not building the CUDA kernels: ${reason}.")
    return()
  endif()
  message(FATAL_ERROR "NATTEN_CUDA is on, but ${reason}.")
endmacro()

include(architectures.cmake)

if(NOT CMAKE_CUDA_COMPILER)
  if(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(NATTEN_NVCC "$ENV{CUDACXX}")
  else()
    find_program(NATTEN_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
  endif()
else()
  set(NATTEN_NVCC "${CMAKE_CUDA_COMPILER}")
endif()
if(NOT NATTEN_NVCC)
  skip_cuda("nvcc was not found")
endif()

execute_process(COMMAND "${NATTEN_NVCC}" --version OUTPUT_VARIABLE version ERROR_QUIET)
if(NOT version MATCHES "release ([0-9]+\\.[0-9]+)")
  skip_cuda("'${NATTEN_NVCC}' does not run as nvcc")
elseif(CMAKE_MATCH_1 VERSION_LESS 12.0)
  skip_cuda("they need nvcc 12.0 or later, and this is ${CMAKE_MATCH_1}")
endif()

execute_process(COMMAND "${NATTEN_NVCC}" --list-gpu-code OUTPUT_VARIABLE known_codes ERROR_QUIET)
natten_gencode_flags(gencode "$ENV{TORCH_CUDA_ARCH_LIST}" "${known_codes}")
if(NOT gencode)
  skip_cuda("TORCH_CUDA_ARCH_LIST names no architecture from 8.0 on that this nvcc knows")
endif()
message(STATUS "CUDA kernels: ${gencode}")

# A trial build: nvcc may refuse the host compiler, or lack the static runtime.
set(CMAKE_CUDA_ARCHITECTURES OFF)
if(NOT CMAKE_CUDA_COMPILER)
  set(ENV{CUDACXX} "${NATTEN_NVCC}")
  unset(CMAKE_CUDA_COMPILER CACHE)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    skip_cuda("'${NATTEN_NVCC}' cannot build a trial program")
  endif()
endif()
enable_language(CUDA)

add_library(
  natten_cuda MODULE
  tensor/forward.cu
  tensor/grad_query.cu
  tensor/grad_key_value.cu
  tensor/plan.cu
  simt/fused.cu
  simt/unfused.cu
  simt/bias_tables.cu
  exports.cu
)
# With the runtime linked in and hidden, the library needs only a driver, whichever CUDA torch was built for.
set_target_properties(
  natten_cuda PROPERTIES
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
)
target_compile_options(natten_cuda PRIVATE ${gencode} -Xfatbin=-compress-all)
target_link_options(natten_cuda PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS natten_cuda LIBRARY DESTINATION natten/_lib)
