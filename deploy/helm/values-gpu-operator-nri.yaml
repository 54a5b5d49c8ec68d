# NVIDIA's GPU Operator with cdi.nriPluginEnabled, which has no runtime class. Add a second -f with
# the preset for your NICs.
#
# The operator heeds this annotation only in its own namespace, and in those that its toolkit's
# variable NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists.
podAnnotations:
  nvidia.cdi.k8s.io/container.rdmad: management.nvidia.com/gpu=all
nodeSelector:
  nvidia.com/gpu.present: "true"
