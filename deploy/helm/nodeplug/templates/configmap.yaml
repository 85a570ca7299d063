{{- if not .Values.driver.target }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "nodeplug.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "nodeplug.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- dict "devices" .Values.devices | toYaml | nindent 4 }}
{{- end }}
