image:
  # Where you pushed the image that deploy/Containerfile builds.
  repository: rdmad
  # Empty means the chart's appVersion.
  tag: ""
  pullSecrets: []

# A Secret with ca.crt, tls.crt and tls.key. `rdmactl certs` makes them.
tlsSecret: rdmad-tls

# With no endpoints, the chart runs a catalog pod.
etcd:
  # Each is HOST:PORT.
  endpoints: []
  prefix: ""
  # A Secret with ca.crt, and optionally tls.crt and tls.key. Without one, set settings.insecure.
  tlsSecret: ""

# These are on the node's own network.
ports:
  control: 7450
  metrics: 7451
  data: 7452

socket:
  # The node's folder that client pods mount.
  hostPath: /run/rdmad
  # Client pods run in this group.
  group: 7450

# Required. What the pod requests, and its limit. Weights count against this, and not against the
# client pods. docs/kubernetes.md has the formula. For example, 208Gi suits one node that holds all
# of Qwen3-32B in bf16.
memory: ""
cpu: "2"

# Extended resources that grant /dev/infiniband. The presets in deploy/helm/ name one for each kind
# of NIC. With any, a pod is not ready until an RDMA port works.
rdmaResources: {}

# Gives the daemon every device of the node, where no device plugin will share them.
privileged: false

gpus:
  # See every GPU of the node, and reserve none. A pod that sees no GPU is not ready.
  enabled: true
  # Needed where NVIDIA's is not the node's default runtime.
  runtimeClassName: ""
  # The node's folder with the driver's lib64/, where no NVIDIA runtime mounts the driver, as on GKE.
  # It needs `privileged`.
  driverPath: ""

drainSeconds: 30

# Further flags, without their dashes: {keep: 3, rate-limit: 100Gb/s, encrypt: all}.
# `require` replaces the hardware that the chart would require, as in {require: none}.
settings: {}

# OnDelete, because a restart drops the weights that a node holds.
updateStrategy: OnDelete

env: []
volumes: []
volumeMounts: []
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists

# Needs the Prometheus operator.
podMonitor:
  enabled: false
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
