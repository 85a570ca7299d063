{{- if .Values.rbac.reader.create }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "nodeplug.name" . }}-reader.{{ .Release.Namespace }}
  labels:
    {{- include "nodeplug.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, events]
    verbs: [get, list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, deviceclasses, resourceclaims]
    verbs: [get, list]
  {{- range $key, $resource := dict "logs" "pods/log" "nodeProxy" "nodes/proxy" }}
  {{- if get $.Values.rbac.reader $key }}
  - apiGroups: [""]
    resources: [{{ $resource }}]
    verbs: [get]
  {{- end }}
  {{- end }}
{{- end }}
