# shellcheck shell=bash
# ./dev test --aarch64: a cross build for the processors of GH200 and GB200, run under QEMU.

AARCH64_ROOT=$PWD/.cache/aarch64

# Unpacks Debian's arm64 libraries. None of their scripts run, and this machine's stay as they are.
need_aarch64_root() {
  need_packages g++-aarch64-linux-gnu mmdebstrap qemu-user
  [[ -d $AARCH64_ROOT ]] && return
  local libraries link scratch=$AARCH64_ROOT.partial
  libraries=$(printf '%s\n' "${BUILD_PACKAGES[@]}" libstdc++-12-dev | grep -e '-dev$' | paste -sd,)
  rm -rf "$scratch"
  mmdebstrap --quiet --variant=extract --skip=check/qemu --architectures=arm64 --include="$libraries" bookworm "$scratch"
  # A link with an absolute target would lead out of the folder.
  find "$scratch" -lname '/*' | while read -r link; do ln -sfrn "$scratch$(readlink "$link")" "$link"; done
  mv "$scratch" "$AARCH64_ROOT"
}

test_aarch64() {
  local folder=$PWD/build-aarch64 emulator=(qemu-aarch64 -L "$AARCH64_ROOT") program
  need_aarch64_root
  need_cuda_12
  CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ PKG_CONFIG_LIBDIR=$AARCH64_ROOT/usr/lib/aarch64-linux-gnu/pkgconfig \
    cmake -S . -B "$folder" "${CMAKE_FLAGS[@]}" -DCMAKE_EXE_LINKER_FLAGS= -DRDMAD_CUDA=ON \
    -DCMAKE_SYSTEM_{NAME=Linux,PROCESSOR=aarch64} -DCMAKE_SYSROOT="$AARCH64_ROOT" \
    -DCMAKE_FIND_ROOT_PATH_MODE_{PROGRAM=NEVER,{INCLUDE,LIBRARY,PACKAGE}=ONLY}
  cmake --build "$folder" --parallel "$(nproc)" --target rdmad rdmactl kernels_test
  "${emulator[@]}" "$folder/bin/kernels_test" --gtest_brief=1

  # Without TLS a daemon asks the kernel who its peers are, by a call that QEMU lacks.
  rm -rf "$folder/emulated"
  mkdir "$folder/emulated"
  "${emulator[@]}" "$folder/bin/rdmactl" certs "$folder/emulated/certs" >/dev/null
  for program in rdmad rdmactl; do
    printf '#!/usr/bin/env bash\nRDMAD_TLS_DIR=%q exec %s "$@"\n' "$folder/emulated/certs" \
      "$(printf '%q ' "${emulator[@]}" "$folder/bin/$program")" | install /dev/stdin "$folder/emulated/$program"
  done
  RDMAD_TEST_BIN=$folder/emulated HF_HUB_OFFLINE=1 python3 -m tools.demo
}
