# AWS EFA. Not vpc.amazonaws.com/efa: AWS's plugin gives each NIC to one pod only, so NCCL's pods
# would get none. docs/deployment.md says how to share them.
rdmaResources:
  rdma/efa_shared: 1
settings:
  transports: [libfabric, tcp]
