{{- define "nodeplug.name" -}}
{{- $name := contains "nodeplug" .Release.Name | ternary .Release.Name (print .Release.Name "-nodeplug") -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* For objects outside any namespace, where two releases may have the same name. */}}
{{- define "nodeplug.clusterName" -}}
{{ include "nodeplug.name" . }}.{{ .Release.Namespace }}
{{- end -}}

{{- define "nodeplug.selector" -}}
app.kubernetes.io/name: nodeplug
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "nodeplug.labels" -}}
{{ include "nodeplug.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{/* JSON: the names of the resources under each API, and whether each API is in use. */}}
{{- define "nodeplug.offer" -}}
{{- $names := dict "dra" list "device-plugin" list -}}
{{- $resources := .Values.driver.target | empty | ternary .Values.devices .Values.driver.resources -}}
{{- range $resources -}}
{{- $api := .api | default $.Values.api -}}
{{- $name := trimPrefix (print $.Values.domain "/") .name -}}
{{- $_ := set $names $api (append (get $names $api) $name | uniq) -}}
{{- end -}}
{{- if not (or $resources .Values.driver.target) -}}
{{- fail "There is nothing to offer. List `devices`, or set `driver.target`." -}}
{{- else if and (not $resources) (eq .Values.api "dra") -}}
{{- fail "No claim could name the driver's devices. List `driver.resources`, so that each gets a DeviceClass." -}}
{{- end -}}
{{- if and $names.dra (semverCompare "<1.32-0" .Capabilities.KubeVersion.Version) -}}
{{- fail (printf "DRA needs Kubernetes 1.32 or newer, and this is %s. Use `api: device-plugin`." .Capabilities.KubeVersion.Version) -}}
{{- end -}}
{{- $plain := get $names "device-plugin" -}}
{{- dict "dra" $names.dra "plain" $plain "devicePlugin" (or (not (empty $plain)) (empty $resources)) | toJson -}}
{{- end -}}

{{- define "nodeplug.deviceClass" -}}
{{- $resource := contains "/" .name | ternary .name (print .domain "/" .name) -}}
{{ regexReplaceAll "[^a-z0-9]+" (base $resource | lower) "-" }}.{{ dir $resource }}
{{- end -}}
