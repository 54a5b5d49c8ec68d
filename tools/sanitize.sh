# shellcheck shell=bash
# ./dev sanitize and ./dev fuzz. Both build with Clang, in folders of their own.

CLANG_PACKAGES=(clang-19 libclang-rt-19-dev llvm-19)

# What CI runs under ASan: the main path, and the failures and bad input that end work half-way.
# The test of seeds would need the simulation built too.
SHORT_TESTS=(tests/system/test_{bad_input,deltas,failures,transfers}.py -k 'not test_a_seed_replays')

# build_sanitized address|address-short|thread TARGET...
build_sanitized() {
  local flags
  case $1 in
    address) flags=("-DRDMAD_SANITIZE=address,undefined,fuzzer-no-link") ;;
    thread) flags=(-DRDMAD_SANITIZE=thread) ;;
    # Unoptimised, and with each target as one batch, because the build is most of this run's time.
    address-short)
      flags=(-DRDMAD_SANITIZE=address -DCMAKE_{BUILD_TYPE=None,CXX_FLAGS=-DNDEBUG,UNITY_BUILD_BATCH_SIZE=0})
      ;;
  esac
  need_packages "${CLANG_PACKAGES[@]}"
  need_cuda_12
  [[ -f build-$1/build.ninja ]] ||
    CC=clang-19 CXX=clang++-19 cmake -S . -B "build-$1" "${CMAKE_FLAGS[@]}" -DRDMAD_WERROR=OFF "${flags[@]}"
  cmake --build "build-$1" --parallel "$(nproc)" --target "${@:2}"
}

# sanitize address|thread [ARGUMENT...]
sanitize() {
  if [[ $* == "address --short" ]]; then
    build_sanitized address-short rdmad rdmactl rdmad-example puppet
    test_sanitized address-short "${PYTEST_IN_PARALLEL[@]}" "${SHORT_TESTS[@]}"
  else
    build_sanitized "$1" all
    test_sanitized "$@"
  fi
}

# Reports go to files, so that one from a process which a test then kills is not missed.
test_sanitized() {
  local folder=$PWD/build-$1 status=0
  shift
  rm -rf "$folder/reports"
  mkdir --mode=1777 "$folder/reports" # Some tests run a daemon as another user.
  local common="log_path=$folder/reports/report"
  export ASAN_OPTIONS=$common:verify_asan_link_order=0 UBSAN_OPTIONS=$common:print_stacktrace=1
  export LSAN_OPTIONS=suppressions=$PWD/tests/lsan.supp:print_suppressions=0
  export TSAN_OPTIONS=$common:suppressions=$PWD/tests/tsan.supp:die_after_fork=0
  local pytest=(env "RDMAD_TEST_BIN=$folder/bin" .venv/bin/pytest --timeout 600)
  if (($# == 0)); then
    ctest --test-dir "$folder" --output-on-failure --parallel "$(nproc)" || status=1
    "${pytest[@]}" "${PYTEST_IN_PARALLEL[@]}" --ignore tests/guests --ignore tests/gpu || status=1
    # Two of these at once, with their shadow memory, do not fit. The bundle needs the extension.
    set -- tests/gpu --ignore tests/gpu/test_bundle.py
  fi
  "${pytest[@]}" "$@" || status=1
  [[ -z $(ls "$folder/reports") ]] || { tail -n 100 "$folder"/reports/* && status=1; }
  return "$status"
}

fuzz() {
  local seconds=${1:-60} target targets=("${@:2}")
  build_sanitized address fuzzer
  ((${#targets[@]} > 0)) || mapfile -t targets < <(build-address/bin/fuzzer)
  for target in "${targets[@]}"; do
    local folder=build-address/fuzz/$target
    mkdir -p "$folder/corpus"
    if ! RDMAD_FUZZ_TARGET=$target build-address/bin/fuzzer -max_total_time="$seconds" -timeout=30 \
      -artifact_prefix="$folder/" "$folder/corpus" 2>"$folder/log"; then
      tail -n 60 "$folder/log"
      return 1
    fi
    echo "$target: $(tail -n 1 "$folder/log")"
  done
}
