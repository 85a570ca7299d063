{{- $dra := (include "nodeplug.offer" . | fromJson).dra }}
{{- if or $dra .Values.rbac.extraRules }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "nodeplug.clusterName" . }}
  labels:
    {{- include "nodeplug.labels" . | nindent 4 }}
rules:
  {{- if $dra }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  {{- if .Values.driver.writesStatus }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [update]
  # Kubernetes 1.36 and newer ask for this as well.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [{{ quote .Values.domain }}]
    verbs: ["associated-node:update"]
  {{- end }}
  {{- end }}
  {{- with .Values.rbac.extraRules }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "nodeplug.clusterName" . }}
  labels:
    {{- include "nodeplug.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "nodeplug.clusterName" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "nodeplug.account" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
