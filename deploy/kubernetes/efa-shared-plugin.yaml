# Provides the resource rdma/efa-shared, which grants all of a node's /dev/infiniband. It runs beside
# AWS's own EFA plugin, and takes nothing from that one. deploy/helm/values-efa.yaml asks for it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: efa-shared-plugin
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: efa-shared-plugin}
  template:
    metadata:
      labels: {app.kubernetes.io/name: efa-shared-plugin}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: aws.amazon.com/efa, operator: Exists}
      containers:
        - name: plugin
          image: squat/generic-device-plugin:0.2.0
          args:
            - --domain=rdma
            # The folder, and not uverbs*: a pattern would make each NIC a resource of its own.
            # containerd grants every device in a folder. The count leaves room for a few releases.
            - '--device={"name": "efa-shared", "groups": [{"count": 4, "paths": [{"path": "/dev/infiniband"}]}]}'
          resources:
            requests: {cpu: 10m}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: dev, mountPath: /dev}
      volumes:
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
