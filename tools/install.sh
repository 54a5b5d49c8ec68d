# shellcheck shell=bash disable=SC2034
# What ./dev needs, and how to get it on Debian 12 and Ubuntu 24.04.

APT_INSTALL="apt-get install -y --no-install-recommends"
CLANG_FORMAT=clang-format-19 # Both distributions have it, and releases format differently.

BUILD_PACKAGES=(
  ca-certificates ccache cmake g++ mold ninja-build pkg-config python3 python3-venv
  libabsl-dev libbenchmark-dev libcli11-dev libgmock-dev libgrpc++-dev libgtest-dev libhwy-dev
  libfabric-dev libhwloc-dev libibverbs-dev libmicrohttpd-dev libnghttp2-dev libprotobuf-dev librdmacm-dev
  libspdlog-dev libssl-dev libtomlplusplus-dev libxxhash-dev lowdown nlohmann-json3-dev prometheus-cpp-dev
  libpugixml-dev protobuf-compiler protobuf-compiler-grpc
)
PYTHON_PACKAGES=(python3-dev)
BUNDLE_PACKAGES=(binutils patchelf)
PACKAGING_PACKAGES=("${BUNDLE_PACKAGES[@]}" dpkg-dev file)
TEST_PACKAGES=(
  "${PYTHON_PACKAGES[@]}" "${BUNDLE_PACKAGES[@]}"
  busybox-static cpio ibverbs-providers iproute2 kmod make netbase openssl perftest qemu-system-x86 xz-utils zstd
)
LINT_PACKAGES=("${PYTHON_PACKAGES[@]}" python3-venv "$CLANG_FORMAT" shellcheck)

is_ubuntu() { grep -q '^ID=ubuntu' /etc/os-release; }

# From release 21 on it skips system headers, and is several times faster.
clang_tidy() { command -v clang-tidy-22 || command -v clang-tidy-19; }

# Runs a command line as root, or else prints it and stops.
as_root() {
  if ((EUID == 0)); then
    DEBIAN_FRONTEND=noninteractive sh -c "$1"
  elif command -v sudo >/dev/null && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
    sudo DEBIAN_FRONTEND=noninteractive sh -c "$1"
  else
    printf 'Some packages are missing, and this user may not install them. Run this, then try again:\n\n' >&2
    printf "  sudo sh -c '%s'\n" "$1" >&2
    exit 1
  fi
}

need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. It needs the likes of: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  # One broken third-party source fails the update, and need not fail the install.
  as_root "apt-get update; $APT_INSTALL ${missing[*]}"
}

need_clang_tidy() {
  clang_tidy >/dev/null ||
    as_root "apt-get update; $APT_INSTALL clang-tidy-22 || $APT_INSTALL clang-tidy-19"
}

# Installs a requirements file into .venv/, unless it is unchanged since the last time.
need_requirements() {
  cmp -s "$1" ".venv/$1" && return
  echo "Installing $1 into .venv/ ..."
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install --quiet --requirement "$1" && cp "$1" ".venv/$1"
}

need_python_tools() { need_requirements requirements-dev.txt; }

# About 6 GB, so only for what runs them.
need_frameworks() { need_requirements requirements-frameworks.txt; }

depends_on() { apt-cache depends "$1" 2>/dev/null | awk -v pattern="$2" '$1 ~ /Depends:/ && $2 ~ pattern { print $2 }'; }

# The packages of the distribution's stock kernel, which has Soft-RoCE.
kernel_packages() {
  if is_ubuntu; then
    local image
    image=$(depends_on linux-image-generic '^linux-image-[0-9]')
    [[ -z $image ]] || echo "$image" "${image/image/modules}" "${image/image/modules-extra}"
  else
    depends_on linux-image-amd64 '^linux-image-[0-9]'
  fi
}

download() {
  local packages
  read -ra packages <<<"$("$2")"
  ((${#packages[@]} > 0)) && (cd "$1" && apt-get -o APT::Sandbox::User=root download "${packages[@]}")
}

# Fills a new folder with the packages that a function names. None of their scripts run.
unpack() {
  local package
  rm -rf "$1"
  mkdir -p "$1"
  if ! download "$1" "$2"; then
    as_root "apt-get update" # The package lists are missing, or too old.
    download "$1" "$2"
  fi
  for package in "$1"/*.deb; do
    dpkg-deb --extract "$package" "$1"
    rm "$package"
  done
}

# Unpacks that kernel for the test guests. It is not installed on this machine.
need_guest_kernel() {
  local folder=.cache/guest-kernel
  [[ -d $folder || $(uname -m) != x86_64 ]] && return
  command -v apt-get >/dev/null || return 0
  local scratch=$folder.partial
  unpack "$scratch" kernel_packages
  [[ -d $scratch/lib/modules ]] || ln -s usr/lib "$scratch/lib"
  PATH=$PATH:/usr/sbin depmod --basedir "$scratch" "$(basename "$scratch"/lib/modules/*)"
  mv "$scratch" "$folder"
}

guest_release() { basename .cache/guest-kernel/lib/modules/*; }

siw_packages() {
  local headers
  headers=linux-headers-$(guest_release)
  echo "$headers" "linux-source-$(guest_release | cut -d. -f1,2)" \
    "$(depends_on "$headers" '^linux-(headers|kbuild)-' | xargs)"
}

# Builds siw, the kernel's software iWARP device, for the guests. Debian's kernels leave it out.
need_guest_siw() {
  local module=.cache/guest-kernel/siw.ko scratch=$PWD/.cache/siw.partial packaged
  [[ -d .cache/guest-kernel && ! -e $module ]] || return 0
  packaged=$(find .cache/guest-kernel -name 'siw.ko*')
  [[ -z $packaged ]] || return 0
  if ! apt-cache show "linux-headers-$(guest_release)" >/dev/null 2>&1; then
    rm -r .cache/guest-kernel # The distribution has moved on to another kernel.
    need_guest_kernel
  fi
  unpack "$scratch" siw_packages
  local sources=$scratch/usr/src headers
  headers=$sources/linux-headers-$(guest_release)
  xz --threads=0 --decompress --stdout "$sources"/linux-source-*.tar.xz |
    tar --extract --directory "$scratch" --strip-components=4 --wildcards '*/drivers/infiniband/sw/siw/*'
  sed -i "s|/usr/src|$sources|" "$headers/Makefile"
  make --silent --jobs=2 -C "$headers" M="$scratch/siw" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
  strip --strip-debug -o "$module" "$scratch/siw/siw.ko"
  rm -r "$scratch"
}

etcd_packages() { echo etcd-server; }
prometheus_packages() { echo prometheus "$(depends_on prometheus '^promtool$')"; }

# need_server etcd|prometheus. Installing either would start it as a system service.
need_server() {
  local folder=.cache/$1
  [[ -d $folder ]] && return
  command -v apt-get >/dev/null || return 0
  unpack "$folder.partial" "$1_packages"
  mv "$folder.partial" "$folder"
}

# need_conda NAME [--without PACKAGE] PACKAGE...
# Installs packages of conda-forge into .cache/NAME, unless it has the same ones already.
need_conda() {
  local folder=.cache/$1
  shift
  cmp -s - "$folder/installed" <<<"$*" && return
  need_python_tools || return
  echo "Installing $* into $folder/ ..."
  .venv/bin/python -m tools.conda "$folder" "$@" && echo "$*" >"$folder/installed"
}

# Neither distribution has it.
need_helm() { need_conda helm kubernetes-helm=4.2; }

# Both distributions have libfabric 1.17, and the daemon must also work with 2.
need_libfabric_2() { need_conda libfabric-2 libfabric1=2.6; }

# conda-forge's name for this machine's platform.
conda_platform() { uname -m | sed 's/^x86_64$/64/; s/^/linux-/'; }

# A driver loads no kernel of a later major release of CUDA, and most users' drivers are for 12.
# The build prefers this nvcc to any other.
need_cuda_12() {
  need_conda cuda-12 cuda-{nvcc-tools,"nvcc-dev_$(conda_platform)",cudart-dev,nvvm-impl}=12.8
}

need_test_tools() {
  need_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
  need_python_tools
  need_frameworks
  need_guest_kernel
  need_guest_siw
  need_server etcd
  need_server prometheus
  need_helm
  need_libfabric_2
}

# need_environment FOLDER FOLDER_OF_LISTS [BASE]
# It also sees the packages of BASE (default: .venv/), so that their pins stay as they are.
# Megatron asks for Python 3.12, and runs on Debian 12's 3.11.
need_environment() {
  local folder=$1 lists=$2 base=${3:-.venv}
  cat "$lists"/*.txt | cmp -s - "$folder/installed" && return
  echo "Installing $lists/requirements.txt into $folder/ ..."
  python3 -m venv "$folder"
  local where='import sysconfig; print(sysconfig.get_path("purelib"))'
  echo "import site; site.addsitedir('$("$base/bin/python" -c "$where")')" \
    >"$("$folder/bin/python" -c "$where")/project.pth"
  local install=("$folder/bin/pip" install --quiet --no-compile --no-warn-conflicts)
  { [[ ! -e $lists/dependencies.txt ]] || "${install[@]}" --requirement "$lists/dependencies.txt"; } &&
    "${install[@]}" --no-deps --ignore-requires-python --requirement "$lists/requirements.txt" &&
    cat "$lists"/*.txt >"$folder/installed"
}

need_real_frameworks() { need_environment .cache/frameworks tests/frameworks; }

need_pinned_frameworks() {
  need_real_frameworks
  need_environment .cache/frameworks-pinned tests/frameworks/pinned .cache/frameworks
}

# What ./dev bench peers compares rdmad with. Mooncake's wheel needs these libraries even for TCP.
need_peers() {
  need_packages libibverbs1 libnuma1 curl
  need_environment .cache/peers tests/bench/peers ||
    echo "The peers did not install. The benchmark will say which are missing." >&2
}
