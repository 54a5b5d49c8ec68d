# NVIDIA's GPU Operator. Add a second -f with the preset for your NICs.
gpus:
  # From release 25.10 on, NVIDIA's runtime is not the nodes' default.
  runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
