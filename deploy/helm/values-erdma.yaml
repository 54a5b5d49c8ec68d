# Alibaba eRDMA. Its controller advertises many shares of each NIC.
rdmaResources:
  aliyun/erdma: 1
settings:
  transports: [verbs, tcp]
