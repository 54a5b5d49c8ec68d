#!/usr/bin/env bash
# Runs a command where there is only loopback, with the frameworks' telemetry off.
# They listen on all addresses, look for their cloud and call home.
set -euo pipefail

export DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
export VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
unset PYTHONDONTWRITEBYTECODE # Or else each of their processes compiles thousands of modules.

namespaces=(--net)
((EUID == 0)) || namespaces+=(--map-root-user)
if ! unshare "${namespaces[@]}" true; then
  echo "This needs a network namespace. Run it as root, or allow user namespaces." >&2
  exit 1
fi
exec unshare "${namespaces[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
