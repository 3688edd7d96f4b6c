cmake_minimum_required(VERSION 3.20)
project(natten LANGUAGES NONE)

# pytest warns, in every run, that it cannot rewrite the import hook of an editable plugin, which Python
# has loaded before it. This tells it not to try. The name sorts after the hook's own .pth file.
if(SKBUILD_STATE STREQUAL "editable")
  file(WRITE "${CMAKE_BINARY_DIR}/natten_editable.pth"
    "import sys; [setattr(m, '__doc__', 'PYTEST_DONT_REWRITE') for n, m in list(sys.modules.items()) "
    "if 'editable' in n and 'natten' in n]\n")
  install(FILES "${CMAKE_BINARY_DIR}/natten_editable.pth" DESTINATION .)
endif()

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
