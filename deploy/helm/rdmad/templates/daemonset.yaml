{{- $labels := include "rdmad.labels" (list . "node") }}
{{- $etcd := .Values.etcd }}
{{- if and $etcd.endpoints (not $etcd.tlsSecret) (not .Values.settings.insecure) }}
{{- fail "etcd needs etcd.tlsSecret, or settings.insecure=true if the network is private" }}
{{- end }}
{{- if not .Values.memory }}
{{- fail "choose the memory of each node's daemon, as with --set memory=208Gi. It must hold three copies of the weights that one node pushes: at least 3.4 times their size, or 208Gi for all of Qwen3-32B in bf16. See docs/kubernetes.md" }}
{{- end }}
{{- $driverPath := and .Values.gpus.enabled .Values.gpus.driverPath }}
{{- if and $driverPath (not .Values.privileged) }}
{{- fail "gpus.driverPath needs privileged=true, because nothing else then grants /dev/nvidia*" }}
{{- end }}
{{- $transports := include "rdmad.value" (.Values.settings.transports | default list) }}
{{- $onlyEfa := and (contains "libfabric" $transports) (not (contains "verbs" $transports)) (not (hasKey .Values.settings "libfabric-provider")) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  updateStrategy:
    type: {{ .Values.updateStrategy }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "{{ .Values.ports.metrics }}"
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "rdmad.pod" . | nindent 6 }}
      # RoCE's addresses belong to the node's own interfaces.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      {{- if and .Values.gpus.enabled .Values.gpus.runtimeClassName }}
      runtimeClassName: {{ .Values.gpus.runtimeClassName | quote }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- if $driverPath }}
      # A new node starts this pod before it has a driver, and a container keeps the devices that
      # the node had when it started.
      initContainers:
        - name: wait-for-driver
          image: {{ include "rdmad.image" . }}
          command:
            - sh
            - -c
            - |
              for file; do
                until [ -e "$file" ]; do echo "Waiting for the NVIDIA driver: no $file yet"; sleep 2; done
              done
            - wait-for-driver
          args:
            - /usr/local/nvidia/lib64/libcuda.so.1
            - /host/dev/nvidiactl
            - /host/dev/nvidia0
            - /host/dev/nvidia-uvm
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: nvidia-driver, mountPath: /usr/local/nvidia, readOnly: true}
            - {name: host-dev, mountPath: /host/dev, readOnly: true}
      {{- end }}
      containers:
        - name: rdmad
          image: {{ include "rdmad.image" . }}
          args:
            {{- include "rdmad.args" . | nindent 12 }}
            {{- if $etcd.endpoints }}
            - {{ printf "--join=etcd://%s/%s" (join "," $etcd.endpoints) (trimAll "/" $etcd.prefix) | trimSuffix "/" | quote }}
            {{- if $etcd.tlsSecret }}
            - --etcd-tls-dir=/etc/rdmad/etcd
            {{- end }}
            {{- else }}
            - --join={{ include "rdmad.catalog" . }}.{{ .Release.Namespace }}.svc:{{ .Values.ports.control }}
            {{- end }}
            - --data-port={{ .Values.ports.data }}
            - --socket-access=group
            - --drain-seconds={{ .Values.drainSeconds }}
            # Nine tenths of the limit.
            - --host-memory={{ regexFind "[0-9.]+" .Values.memory | mulf 0.9 }}{{ regexFind "[MGT]i?" .Values.memory }}B
            {{- if not .Values.gpus.enabled }}
            - --gpu-memory=0
            {{- end }}
            {{- if not (hasKey .Values.settings "require") }}
            - --require={{ include "rdmad.require" . }}
            {{- end }}
            {{- range $name, $value := .Values.settings }}
            - {{ printf "--%s=%s" $name (include "rdmad.value" $value) | quote }}
            {{- end }}
          env:
            {{- include "rdmad.env" "spec.nodeName" | nindent 12 }}
            {{- if .Values.gpus.enabled }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
            {{- if $driverPath }}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
            {{- end }}
            {{- if $onlyEfa }}
            # libfabric 2.1 finds no EFA device if libibverbs also lists another kind, as on p6. So
            # libibverbs gets an empty list of drivers, and then this one.
            - {name: RDMAV_DRIVERS, value: efa}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            {{- range $name, $port := .Values.ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          {{- include "rdmad.probes" . | nindent 10 }}
          resources:
            requests:
              cpu: {{ .Values.cpu | quote }}
            limits:
              memory: {{ .Values.memory }}
              {{- with .Values.rdmaResources }}
              {{- toYaml . | nindent 14 }}
              {{- end }}
          securityContext:
            # Kubernetes gives added capabilities only to root.
            runAsUser: 0
            runAsGroup: {{ int64 .Values.socket.group }}
            privileged: {{ .Values.privileged }}
            readOnlyRootFilesystem: true
            {{- if not .Values.privileged }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            - {name: socket, mountPath: /run/rdmad}
            - {name: tls, mountPath: /etc/rdmad/tls, readOnly: true}
            {{- if $etcd.tlsSecret }}
            - {name: etcd, mountPath: /etc/rdmad/etcd, readOnly: true}
            {{- end }}
            {{- if $driverPath }}
            - {name: nvidia-driver, mountPath: /usr/local/nvidia, readOnly: true}
            {{- end }}
            {{- if $onlyEfa }}
            - {name: no-verbs-drivers, mountPath: /etc/libibverbs.d, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: socket
          hostPath: {path: {{ .Values.socket.hostPath | quote }}, type: DirectoryOrCreate}
        - name: tls
          secret: {secretName: {{ .Values.tlsSecret | quote }}}
        {{- if $etcd.tlsSecret }}
        - name: etcd
          secret: {secretName: {{ $etcd.tlsSecret | quote }}}
        {{- end }}
        {{- if $driverPath }}
        - name: nvidia-driver
          hostPath: {path: {{ $driverPath | quote }}, type: DirectoryOrCreate}
        - name: host-dev
          hostPath: {path: /dev, type: Directory}
        {{- end }}
        {{- if $onlyEfa }}
        - name: no-verbs-drivers
          emptyDir: {}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
