{{/* Takes a list: the root, and the component. */}}
{{- define "rdmad.labels" -}}
app.kubernetes.io/name: rdmad
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "rdmad.catalog" -}}
{{ .Release.Name }}-catalog
{{- end }}

{{- define "rdmad.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{- define "rdmad.pod" -}}
automountServiceAccountToken: false
# Their variables would begin with RDMAD_, as the daemon's settings do.
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- end }}

{{/* The brackets suit both IPv4 and IPv6. */}}
{{- define "rdmad.args" -}}
- --node-name=$(NODE_NAME)
- --listen=[$(POD_IP)]:{{ .Values.ports.control }}
- --metrics=[$(POD_IP)]:{{ .Values.ports.metrics }}
- --tls-dir=/etc/rdmad/tls
- --log-format=json
{{- end }}

{{/* Takes a setting's value. Helm reads every number of a values file as a float. */}}
{{- define "rdmad.value" -}}
{{ if kindIs "float64" . }}{{ toJson . }}{{ else }}{{ join "," . }}{{ end }}
{{- end }}

{{/* The daemon's --require, unless the settings give their own. */}}
{{- define "rdmad.require" -}}
{{- $settings := .Values.settings }}
{{- $required := list }}
{{- $offGpus := regexMatch "^0+ ?([A-Za-z]*)$" (get $settings "gpu-memory" | toString) }}
{{- if and .Values.gpus.enabled (not $offGpus) }}
{{- $required = append $required "gpu" }}
{{- end }}
{{- if hasKey $settings "transports" }}
{{- $isSoftware := regexMatch "(?i)^((tcp|net|sockets|udp|shm|sm2)(;|$)|ofi_)" (get $settings "libfabric-provider" | toString) }}
{{- if regexMatch (ternary "(?i)verbs" "(?i)verbs|libfabric" $isSoftware) (include "rdmad.value" $settings.transports) }}
{{- $required = append $required "rdma" }}
{{- end }}
{{- else if and .Values.rdmaResources (ne (get $settings "encrypt" | toString | lower) "all") }}
{{- $required = append $required "rdma" }}
{{- end }}
{{- join "," $required | default "none" }}
{{- end }}

{{/* Takes the field that names the node. */}}
{{- define "rdmad.env" -}}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: {{ . }}}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
# A variable, so that rdmactl finds it too.
- name: RDMAD_SOCKET
  value: /run/rdmad/rdmad.sock
{{- end }}

{{- define "rdmad.probes" -}}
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
{{- end }}
