# InfiniBand or RoCE, through the RDMA shared device plugin. Use the name that yours advertises.
rdmaResources:
  rdma/hca_shared_devices_a: 1
settings:
  transports: [verbs, tcp]
