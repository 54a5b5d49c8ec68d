{{- $labels := include "rdmad.labels" (list . "node") }}
{{- $etcd := .Values.etcd }}
{{- if and $etcd.endpoints (not $etcd.tlsSecret) (not .Values.settings.insecure) }}
{{- fail "etcd needs etcd.tlsSecret, or settings.insecure=true if the network is private" }}
{{- end }}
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
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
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
            {{- range $name, $value := .Values.settings }}
            - {{ printf "--%s=%s" $name (include "rdmad.value" $value) | quote }}
            {{- end }}
          env:
            {{- include "rdmad.env" "spec.nodeName" | nindent 12 }}
            {{- if .Values.gpus.enabled }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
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
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/rdmad}
            - {name: tls, mountPath: /etc/rdmad/tls, readOnly: true}
            {{- if $etcd.tlsSecret }}
            - {name: etcd, mountPath: /etc/rdmad/etcd, readOnly: true}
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
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
