# shellcheck shell=bash
# ./dev package: the .deb and the wheel.

TOOLCHAIN=$PWD/.cache/toolchain

# The wheel is built against conda-forge's current libraries, for glibc 2.28, with the oldest Python
# that it supports. libfabric gives only its headers, which later packages leave out. ICU would
# double the wheel's size, for a part of libxml2 that hwloc does not use.
need_toolchain() {
  need_conda toolchain --without icu gxx=15 "sysroot_$(conda_platform)=2.28" python=3.10 \
    cli11 libfabric=1.22 libgrpc=1.83 libhwloc libhwy liblzma-devel libmicrohttpd libnghttp2 libxml2-devel \
    nlohmann_json openssl prometheus-cpp pugixml rdma-core spdlog tomlplusplus xxhash zlib
}

package_deb() {
  build rdmad rdmactl rdmad_shared manual
  cpack --config build/CPackConfig.cmake -B build/cpack
  mv build/cpack/*.deb dist/
}

package_wheel() {
  need_cuda_12
  need_toolchain
  rm -rf build-wheel
  CC=$TOOLCHAIN/bin/gcc CXX=$TOOLCHAIN/bin/g++ PKG_CONFIG_LIBDIR=$TOOLCHAIN/lib/pkgconfig:$TOOLCHAIN/share/pkgconfig \
    .venv/bin/pip --python "$TOOLCHAIN/bin/python" wheel --quiet --no-deps --wheel-dir build-wheel/plain \
    --config-settings={build-dir=build-wheel,cmake.define.{RDMAD_CUDA=ON,RDMAD_WERROR=ON}} \
    --config-settings=cmake.define.{CMAKE_CXX_COMPILER_LAUNCHER=ccache,"CMAKE_INSTALL_RPATH=$TOOLCHAIN/lib"} \
    --config-settings="cmake.define.CMAKE_PREFIX_PATH=$TOOLCHAIN" .
  .venv/bin/python -m tools.wheel build-wheel/plain/*.whl "$TOOLCHAIN" dist
}

package() {
  rm -rf dist
  mkdir dist
  package_deb
  package_wheel
  ls -1sh dist/*
}

# The wheel has other releases of gRPC, Protobuf and the compiler than ./dev test uses, so the
# tests of real daemons run again, on its programs and its extension.
test_wheel() {
  local environment=$PWD/build-wheel/environment programs=$PWD/build-wheel/programs packages
  build all
  .venv/bin/python -m venv "$environment"
  "$environment/bin/pip" install --quiet dist/*.whl
  packages=$(echo "$environment"/lib/*/site-packages)
  echo "$PWD"/.venv/lib/*/site-packages >"$packages/project.pth"
  mkdir "$programs"
  ln -s "$PWD"/build/bin/* "$programs"
  ln -sf "$packages"/rdmad/bin/* "$programs"
  # That test copies the programs away from their libraries.
  RDMAD_TEST_BIN=$programs "$environment/bin/python" -m pytest "${PYTEST_IN_PARALLEL[@]}" \
    tests/{deploy,hardware,jobs,python,system} -k 'not test_as_nobody_where_no_rdma_library_is_installed'
}
