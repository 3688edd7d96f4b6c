# The CPU kernels and a program that runs them for the tests; see make/cpu.mk.
cmake_minimum_required(VERSION 3.20)
project(natten_foreign LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra -Werror)

add_subdirectory(../../../csrc/cpu kernels)
add_executable(runner runner.cpp)
target_link_libraries(runner PRIVATE ${CMAKE_DL_LIBS})
