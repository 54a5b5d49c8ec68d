# GKE Standard, with Google's own GPU driver and device plugin.
#
# That plugin shows a pod only the GPUs that it reserves. So the daemon gets them as Google's own
# monitoring does: it is privileged, and mounts the driver.
privileged: true
gpus:
  driverPath: /home/kubernetes/bin/nvidia
# GKE moves each RDMA NIC into the pod that asks for it, and so away from the daemon. If your jobs
# use hostNetwork instead, the NICs can be shared: set this to [verbs, tcp].
settings:
  transports: [tcp]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: cloud.google.com/gke-accelerator, operator: Exists}
