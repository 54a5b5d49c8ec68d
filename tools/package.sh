# shellcheck shell=bash
# ./dev package: the .deb and the wheel.

# package [PYTHON...]
package() {
  (($# > 0)) || set -- "$PWD/.venv/bin/python"
  rm -rf dist
  build rdmad rdmactl rdmad_shared manual
  cpack --config build/CPackConfig.cmake -B build/cpack
  mkdir dist
  mv build/cpack/*.deb dist/

  local python flag settings=()
  for flag in "${CMAKE_FLAGS[@]}"; do
    [[ $flag != -D* ]] || settings+=(--config-settings "cmake.define.${flag#-D}")
  done
  for python; do
    rm -rf build-wheel
    .venv/bin/pip --python "$(command -v "$python")" wheel --quiet --no-deps --wheel-dir build-wheel/plain \
      --config-settings build-dir=build-wheel "${settings[@]}" .
    # It copies in what the binaries link. They link no RDMA or CUDA library.
    PATH=$PWD/.venv/bin:$PATH auditwheel repair --wheel-dir dist build-wheel/plain/*.whl 2>build-wheel/log ||
      { cat build-wheel/log >&2 && return 1; }
  done
  ls -1sh dist/*
}
