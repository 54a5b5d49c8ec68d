# AWS EFA for an unprivileged daemon. First apply deploy/kubernetes/efa-shared-plugin.yaml, which
# provides this resource, or the pods stay Pending. values-eks-efa.yaml needs no plugin.
#
# Not vpc.amazonaws.com/efa: AWS's plugin gives each NIC to one pod, so NCCL's pods would get none.
rdmaResources:
  rdma/efa-shared: 1
settings:
  transports: [libfabric, tcp]
