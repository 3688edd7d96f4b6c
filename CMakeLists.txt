cmake_minimum_required(VERSION 3.20)
project(natten LANGUAGES NONE)

# Without a compiler the install still succeeds, and the portable back end takes over.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: natten will use its portable back end.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_subdirectory(csrc/cpu)
add_subdirectory(csrc/cuda)
