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

{{- define "nodeplug.metadata" -}}
name: {{ include "nodeplug.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "nodeplug.labels" . | nindent 2 }}
{{- end -}}

{{- define "nodeplug.account" -}}
{{ .Values.serviceAccount.name | default (include "nodeplug.name" .) }}
{{- end -}}

{{- define "nodeplug.api" -}}
{{ .Values.api | trim | lower }}
{{- end -}}

{{/* JSON: the names of the resources under each API, and whether each API is in use. */}}
{{- define "nodeplug.offer" -}}
{{- $names := dict "dra" list "device-plugin" list -}}
{{- $default := include "nodeplug.api" . -}}
{{- $resources := .Values.driver.target | empty | ternary .Values.devices .Values.driver.resources -}}
{{- $resources = include "nodeplug.sections" $resources | fromJsonArray -}}
{{- range $entry := $resources -}}
{{- $api := $entry.api | default $default | trim | lower -}}
{{- $name := kindIs "string" $entry.name | ternary $entry.name (toJson $entry.name) | trim | trimPrefix (print $.Values.domain "/") -}}
{{- $_ := set $names $api (append (get $names $api) $name | uniq) -}}
{{- end -}}
{{- if not (or $resources .Values.driver.target) -}}
{{- fail "There is nothing to offer. List `devices`, or set `driver.target`." -}}
{{- else if and (not $resources) (eq $default "dra") .Values.deviceClasses.create -}}
{{- fail "No claim could name the driver's devices. List `driver.resources`, so that each gets a DeviceClass, or set `deviceClasses.create: false` and make your own." -}}
{{- end -}}
{{- $plain := get $names "device-plugin" -}}
{{- $dra := or (not (empty $names.dra)) (and (empty $resources) (eq $default "dra")) -}}
{{- if and $dra (semverCompare "<1.32-0" .Capabilities.KubeVersion.Version) -}}
{{- fail (printf "DRA needs Kubernetes 1.32 or newer, and this is %s. Use `api: device-plugin`." .Capabilities.KubeVersion.Version) -}}
{{- end -}}
{{- dict "claimed" $names.dra "plain" $plain "dra" $dra "devicePlugin" (or (not (empty $plain)) (not $dra)) | toJson -}}
{{- end -}}

{{/* Refuses values that are valid alone but not together. */}}
{{- define "nodeplug.check" -}}
{{- $dra := (include "nodeplug.offer" . | fromJson).dra -}}
{{- if not .Values.driver.target }}{{ include "nodeplug.checkDevices" . }}{{ end -}}
{{- if and .Values.driver.options (not .Values.driver.target) -}}
{{- fail "The agent takes no `driver.options`. Set `driver.target`, or remove them." -}}
{{- else if and .Values.driver.deviceMetadata (not $dra) -}}
{{- fail "Only DRA has metadata files. Set `api: dra`, or remove `driver.deviceMetadata`." -}}
{{- else if and .Values.nri.enabled (not (and $dra .Values.driver.target)) -}}
{{- fail "`nri.enabled` is for a NetworkDriver under DRA. Set `driver.target` and `api: dra`." -}}
{{- else if and .Values.nri.enabled (eq (toString .Values.nri.propagation) "Bidirectional") (not (.Values.securityContext).privileged) -}}
{{- fail "Only a privileged container can have `nri.propagation: Bidirectional`. Set `securityContext.privileged` and `allowPrivilegeEscalation`." -}}
{{- else if not (or .Values.serviceAccount.create .Values.serviceAccount.name) -}}
{{- fail "With `serviceAccount.create: false`, set `serviceAccount.name`." -}}
{{- end -}}
{{- end -}}

{{/* JSON: the DeviceClass of each resource under DRA, and its `owner` if that is not this release. */}}
{{- define "nodeplug.deviceClasses" -}}
{{- $kubernetes := .Capabilities.KubeVersion.Version -}}
{{- $version := print "resource.k8s.io/" (semverCompare "<1.34-0" $kubernetes | ternary "v1beta1" "v1") -}}
{{- $create := .Values.deviceClasses.create -}}
{{- $asked := dig "extendedResourceName" "auto" .Values.deviceClasses | toString -}}
{{- $extended := or (eq $asked "true") (and (eq $asked "auto") (semverCompare ">=1.36-0" $kubernetes)) -}}
{{- $classes := list -}}
{{- range (include "nodeplug.offer" . | fromJson).claimed -}}
{{- if and $extended (semverCompare "<1.34-0" $kubernetes) -}}
{{- fail (printf "`deviceClasses.extendedResourceName` needs Kubernetes 1.34 or newer, and this is %s. Remove it, and use claims." $kubernetes) -}}
{{- end -}}
{{- $resource := contains "/" . | ternary . (print $.Values.domain "/" .) -}}
{{- $name := print (regexReplaceAll "[^a-z0-9]+" (base $resource | lower) "-") "." (dir $resource) -}}
{{- range $classes -}}
{{- if and $create (eq .name $name) }}{{ fail (printf "%s and %s would both have the DeviceClass %s. Rename one, or set `deviceClasses.create: false`." .resource $resource $name) }}{{ end -}}
{{- end -}}
{{- $expression := printf "device.driver == %q && device.attributes[%q].resource == %q" $.Values.domain $.Values.domain . -}}
{{- $class := dict "apiVersion" $version "name" $name "resource" $resource "expression" $expression "create" $create "extended" (and $create $extended) -}}
{{- with and $create (lookup $version "DeviceClass" "" $name) -}}
{{- $notes := .metadata.annotations | default dict -}}
{{- $release := print (get $notes "meta.helm.sh/release-namespace") "/" (get $notes "meta.helm.sh/release-name") -}}
{{- if ne $release (print $.Release.Namespace "/" $.Release.Name) -}}
{{- $owner := eq $release "/" | ternary "no Helm release" (print "the release " $release) -}}
{{- if ne (toJson .spec.selectors) (dict "cel" (dict "expression" $expression) | list | toJson) -}}
{{- fail (printf "The DeviceClass %s exists, belongs to %s, and selects other devices. Rename the resource, or set `deviceClasses.create: false`." $name $owner) -}}
{{- end -}}
{{- $_ := set $class "owner" $owner -}}
{{- $_ := set $class "create" false -}}
{{- $_ := set $class "extended" (eq (toString .spec.extendedResourceName) $resource) -}}
{{- end -}}
{{- end -}}
{{- $classes = append $classes $class -}}
{{- end -}}
{{- toJson $classes -}}
{{- end -}}
