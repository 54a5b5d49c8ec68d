# Rendered from deploy/helm/rdmad, with its defaults, by ./dev format.
# Set the image, and the two memory sizes in capitals. docs/kubernetes.md says how.
---
# Source: rdmad/templates/catalog.yaml
apiVersion: v1
kind: Service
metadata:
  name: rdmad-catalog
  namespace: rdmad
  labels:
    app.kubernetes.io/name: rdmad
    app.kubernetes.io/instance: rdmad
    app.kubernetes.io/component: catalog
spec:
  # A new catalog waits only a second for the nodes to write theirs back, and a probe takes longer.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: rdmad
    app.kubernetes.io/instance: rdmad
    app.kubernetes.io/component: catalog
  ports:
    - {name: control, port: 7450, targetPort: control}

---
# Source: rdmad/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdmad
  namespace: rdmad
  labels:
    app.kubernetes.io/name: rdmad
    app.kubernetes.io/instance: rdmad
    app.kubernetes.io/component: node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rdmad
      app.kubernetes.io/instance: rdmad
      app.kubernetes.io/component: node
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdmad
        app.kubernetes.io/instance: rdmad
        app.kubernetes.io/component: node
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7451"
    spec:
      automountServiceAccountToken: false
      # Their variables would begin with RDMAD_, as the daemon's settings do.
      enableServiceLinks: false
      # RoCE's addresses belong to the node's own interfaces.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: 50
      nodeSelector:
        {}
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: rdmad
          image: "rdmad:0.1.0"
          args:
            - --node-name=$(NODE_NAME)
            - --listen=[$(POD_IP)]:7450
            - --metrics=[$(POD_IP)]:7451
            - --tls-dir=/etc/rdmad/tls
            - --log-format=json
            - --join=rdmad-catalog.rdmad.svc:7450
            - --data-port=7452
            - --socket-access=group
            - --drain-seconds=30
            # Nine tenths of the limit.
            - --host-memory=MEMORY_BUDGET
            - --require=gpu
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # A variable, so that rdmactl finds it too.
            - name: RDMAD_SOCKET
              value: /run/rdmad/rdmad.sock
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          ports:
            - {name: control, containerPort: 7450}
            - {name: data, containerPort: 7452}
            - {name: metrics, containerPort: 7451}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 6
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 4
          resources:
            requests:
              cpu: "2"
            limits:
              memory: MEMORY_LIMIT
          securityContext:
            # Kubernetes gives added capabilities only to root.
            runAsUser: 0
            runAsGroup: 7450
            privileged: false
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/rdmad}
            - {name: tls, mountPath: /etc/rdmad/tls, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: "/run/rdmad", type: DirectoryOrCreate}
        - name: tls
          secret: {secretName: "rdmad-tls"}

---
# Source: rdmad/templates/catalog.yaml
# It needs no volume: after a restart, the nodes write the catalog back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rdmad-catalog
  namespace: rdmad
  labels:
    app.kubernetes.io/name: rdmad
    app.kubernetes.io/instance: rdmad
    app.kubernetes.io/component: catalog
spec:
  # Two at once would be two catalogs.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: rdmad
      app.kubernetes.io/instance: rdmad
      app.kubernetes.io/component: catalog
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdmad
        app.kubernetes.io/instance: rdmad
        app.kubernetes.io/component: catalog
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7451"
    spec:
      automountServiceAccountToken: false
      # Their variables would begin with RDMAD_, as the daemon's settings do.
      enableServiceLinks: false
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: rdmad
          image: "rdmad:0.1.0"
          args:
            - --node-name=$(NODE_NAME)
            - --listen=[$(POD_IP)]:7450
            - --metrics=[$(POD_IP)]:7451
            - --tls-dir=/etc/rdmad/tls
            - --log-format=json
            - --transports=tcp
            - --gpu-memory=0
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # A variable, so that rdmactl finds it too.
            - name: RDMAD_SOCKET
              value: /run/rdmad/rdmad.sock
          ports:
            - {name: control, containerPort: 7450}
            - {name: metrics, containerPort: 7451}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 6
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 4
          resources:
            requests: {cpu: 250m}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/rdmad}
            - {name: tls, mountPath: /etc/rdmad/tls, readOnly: true}
      volumes:
        - name: socket
          emptyDir: {}
        - name: tls
          secret: {secretName: "rdmad-tls"}
