{{- if not .Values.etcd.endpoints }}
{{- $labels := include "rdmad.labels" (list . "catalog") }}
# It needs no volume: after a restart, the nodes write the catalog back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rdmad.catalog" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  # Two at once would be two catalogs.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "{{ .Values.ports.metrics }}"
    spec:
      {{- include "rdmad.pod" . | nindent 6 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: rdmad
          image: {{ include "rdmad.image" . }}
          args:
            {{- include "rdmad.args" . | nindent 12 }}
            - --transports=tcp
            - --gpu-memory=0
            {{- with .Values.settings.cluster }}
            - {{ printf "--cluster=%s" (include "rdmad.value" .) | quote }}
            {{- end }}
            {{- with .Values.settings.encrypt }}
            - {{ printf "--encrypt=%s" . | quote }}
            {{- end }}
          env: {{- include "rdmad.env" "metadata.name" | nindent 12 }}
          ports:
            - {name: control, containerPort: {{ .Values.ports.control }}}
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
          {{- include "rdmad.probes" . | nindent 10 }}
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
          secret: {secretName: {{ .Values.tlsSecret | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rdmad.catalog" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  # A new catalog waits only a second for the nodes to write theirs back, and a probe takes longer.
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: control, port: {{ .Values.ports.control }}, targetPort: control}
{{- end }}
