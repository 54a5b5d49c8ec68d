set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# Most of a file's cost is its libraries' headers, so a target's files are compiled in batches.
# Names that are local to a file must therefore differ from those of the target's other files.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile each target's files in batches")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 10 CACHE STRING "The files in a batch, or 0 for all")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
# Line tables are enough for profiles and stack traces, and halve the build time.
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -g1 -DNDEBUG")

if(RDMAD_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O1 -g1 -DNDEBUG")
  add_compile_options(-fsanitize=${RDMAD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${RDMAD_SANITIZE})
endif()

add_library(rdmad_settings INTERFACE)
target_include_directories(rdmad_settings INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_options(rdmad_settings INTERFACE
  -Wall -Wextra $<$<COMPILE_LANGUAGE:CXX>:-Wnon-virtual-dtor> -Wimplicit-fallthrough -Wno-missing-field-initializers
  # GCC 12 and 13 raise these falsely inside Abseil, libstdc++ and their own intrinsics.
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-restrict -Wno-dangling-reference -Wno-array-bounds -Wno-stringop-overflow>
  $<$<BOOL:${RDMAD_WERROR}>:-Werror>)
