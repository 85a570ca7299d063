{{/*
JSON: the container's `mounts`, the `flags` that name them, and the pod's `volumes`.

Both APIs' directories are always there, so that a pod that got its device through the other API
is seen, and can leave. Only those of an API in use must exist. The kubelet's root is never
mounted whole: its `pods` directory holds every secret of the node.
*/}}
{{- define "nodeplug.storage" -}}
{{- $offer := include "nodeplug.offer" . | fromJson -}}
{{- $root := clean .Values.kubeletRoot -}}
{{- $wanted := list
  (dict "name" "dev" "path" "/dev" "readOnly" true "exists" true)
  (dict "name" "device-plugins" "path" "/var/lib/kubelet/device-plugins" "host" .Values.pluginDirectory "exists" $offer.devicePlugin)
  (dict "name" "registry" "path" (print $root "/plugins_registry") "exists" $offer.dra)
  (dict "name" "state" "path" (print $root "/plugins/" .Values.domain))
  (dict "name" "cdi" "path" "/var/run/cdi" "host" .Values.cdiDirectory)
  (dict "name" "pod-resources" "path" (print $root "/pod-resources") "readOnly" true)
-}}
{{- $flags := list -}}
{{- $settings := toJson .Values.devices | lower -}}
{{- /* The runtime names its directories as the host does, so ours must have that name too. */ -}}
{{- $cdi := clean .Values.cdiDirectory -}}
{{- if not (has $cdi (list "/var/run/cdi" "/run/cdi")) -}}
{{- $wanted = append $wanted (dict "name" "own-cdi" "path" $cdi) -}}
{{- $flags = append $flags (print "--cdi-directory=" $cdi) -}}
{{- end -}}
{{- /*
Only the runtime knows whether CDI is on, and whether a deleted pod's container still runs.
A directory, as the runtime makes its socket anew at each start. /run is on every node, whereas a
mount for each distribution would fail or leave a stray directory on all the others.
*/ -}}
{{- $socket := (.Values.runtime).socket | default "" | trimPrefix "unix://" -}}
{{- if (.Values.runtime).assumeCdi -}}
{{- $flags = append $flags "--assume-cdi" -}}
{{- else -}}
{{- $directory := hasPrefix "/var/snap/microk8s/" $root | ternary "/var/snap/microk8s/common/run" "/run" -}}
{{- if $socket -}}
{{- $directory = dir $socket -}}
{{- $flags = append $flags (print "--runtime-socket=/host" (clean $socket)) -}}
{{- end -}}
{{- $mount := dict "name" "runtime" "path" (print "/host" $directory) "host" $directory "readOnly" true "exists" true -}}
{{- /* A network driver could not remove a namespace that stayed mounted here. */ -}}
{{- $wanted = append $wanted (merge $mount (empty .Values.nri.enabled | ternary (dict "submounts" true) (dict "propagation" "HostToContainer"))) -}}
{{- end -}}
{{- if not .Values.driver.target -}}
{{- /* A pod's own sysfs hides the host's network interfaces. */ -}}
{{- if and (contains "parentinterface" $settings) (not .Values.hostNetwork) -}}
{{- $wanted = append $wanted (dict "name" "sys" "path" "/sys" "readOnly" true "exists" true "submounts" true) -}}
{{- end -}}
{{- if contains "\"cdi\":" $settings -}}
{{- $wanted = append $wanted (dict "name" "vendor-cdi" "path" "/etc/cdi" "readOnly" true) -}}
{{- end -}}
{{- end -}}
{{- if .Values.nri.enabled -}}
{{- /* The directory, as the runtime makes its socket anew at each start. */ -}}
{{- $wanted = append $wanted (dict "name" "nri" "path" "/var/run/nri" "host" .Values.nri.directory) -}}
{{- $wanted = append $wanted (dict "name" "netns" "path" .Values.nri.namespaces "propagation" (.Values.nri.propagation | default "HostToContainer")) -}}
{{- end -}}

{{- $mounts := list -}}
{{- $volumes := list -}}
{{- if not .Values.driver.target -}}
{{- $mounts = append $mounts (dict "name" "config" "mountPath" "/etc/nodeplug" "readOnly" true) -}}
{{- $volumes = append $volumes (dict "name" "config" "configMap" (dict "name" (include "nodeplug.name" .))) -}}
{{- end -}}
{{- /* A path or a name that the user's own mounts have taken stays theirs. */ -}}
{{- $paths := list -}}
{{- range .Values.extraVolumeMounts }}{{ $paths = append $paths (clean .mountPath) }}{{ end -}}
{{- $names := list -}}
{{- range .Values.extraVolumes }}{{ $names = append $names .name }}{{ end -}}
{{- range $wanted -}}
{{- if not (has .path $paths) -}}
{{- $paths = append $paths .path -}}
{{- $name := has .name $names | ternary (print "nodeplug-" .name) .name -}}
{{- $mount := dict "name" $name "mountPath" .path -}}
{{- if .readOnly }}{{ $_ := set $mount "readOnly" true }}{{ end -}}
{{- if and .submounts (semverCompare ">=1.31-0" $.Capabilities.KubeVersion.Version) }}{{ $_ := set $mount "recursiveReadOnly" "IfPossible" }}{{ end -}}
{{- with .propagation }}{{ $_ := set $mount "mountPropagation" . }}{{ end -}}
{{- $mounts = append $mounts $mount -}}
{{- $source := dict "path" (.host | default .path) "type" (empty .exists | ternary "DirectoryOrCreate" "Directory") -}}
{{- $volumes = append $volumes (dict "name" $name "hostPath" $source) -}}
{{- end -}}
{{- end -}}
{{- range $index, $path := .Values.hostPaths -}}
{{- if not (has (clean $path) $paths) -}}
{{- $name := print "host-" $index -}}
{{- $mounts = append $mounts (dict "name" $name "mountPath" $path "readOnly" true) -}}
{{- $volumes = append $volumes (dict "name" $name "hostPath" (dict "path" $path)) -}}
{{- end -}}
{{- end -}}
{{- dict "flags" $flags "mounts" (concat $mounts (.Values.extraVolumeMounts | default list)) "volumes" (concat $volumes (.Values.extraVolumes | default list)) | toJson -}}
{{- end -}}
