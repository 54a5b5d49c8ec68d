# Amazon EKS with EFA, on the NVIDIA AMIs of Amazon Linux 2023 or Bottlerocket.
#
# AWS's device plugin gives each NIC to one pod, so the daemon asks it for none and NCCL's pods get
# them all. A privileged pod opens them anyway. Bottlerocket also shows every GPU only to such a pod.
# For an unprivileged daemon, use values-efa.yaml.
privileged: true
settings:
  transports: [libfabric, tcp]
# Nodes that have both GPUs and EFA. Add your instance type if it is missing.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - key: node.kubernetes.io/instance-type
              operator: In
              values:
                - p4d.24xlarge
                - p4de.24xlarge
                - p5.48xlarge
                - p5e.48xlarge
                - p5en.48xlarge
                - p6-b200.48xlarge
                - p6-b300.48xlarge
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: aws.amazon.com/efa, operator: Exists}
