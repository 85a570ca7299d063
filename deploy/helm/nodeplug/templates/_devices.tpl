{{/*
The agent's rules between the settings in `devices`; the schema has those for each setting alone.
A file that the agent refuses would install unnoticed, and take its devices at the next restart.
*/}}

{{/* JSON: a list or its only item, as the agent reads it. Keys are lowered, and nulls are gone. */}}
{{- define "nodeplug.sections" -}}
{{- $sections := list -}}
{{- range kindIs "slice" . | ternary . (list .) -}}
{{- if kindIs "map" . -}}
{{- $section := dict -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $section ($key | trim | lower) $value }}{{ end -}}
{{- end -}}
{{- $sections = append $sections $section -}}
{{- end -}}
{{- end -}}
{{- toJson $sections -}}
{{- end -}}

{{- define "nodeplug.word" -}}
{{ kindIs "invalid" . | ternary "" . | toString | trim | lower }}
{{- end -}}

{{/* A line for each mistake in an `entry` of paths or expose. */}}
{{- define "nodeplug.placementMistakes" -}}
{{- $entry := .entry -}}
{{- $owned := or (hasKey $entry "uid") (hasKey $entry "gid") (hasKey $entry "mode") -}}
{{- $oneFile := regexMatch "[^/]$" (include "nodeplug.word" $entry.mountpath) -}}
{{- $chooses := or (hasKey $entry "name") (hasKey $entry "index") -}}
{{- $yes := list "true" "yes" "on" "1" -}}
{{- $isMount := eq (include "nodeplug.word" $entry.type) "mount" -}}
{{- $readOnly := has (include "nodeplug.word" $entry.readonly) $yes -}}
{{- $writes := include "nodeplug.word" $entry.permissions | default "w" | contains "w" -}}
{{- if regexMatch "^/((dev|\\*+)(/[*?]*\\*[*?]*)?)?$" (toString $entry.path | trim | clean) }}
The path {{ trim $entry.path }} gives pods every node of the host, its disks too. Name the nodes.
{{- end -}}
{{- if and $readOnly $writes (not $isMount) }}
readOnly is for a Mount, so this Device would be writable. Write `permissions: r`, or remove readOnly.
{{- else if and $isMount (not $readOnly) (not $writes) }}
permissions are for a Device, so this Mount would be writable. Write `readOnly: true`, or remove permissions.
{{- end -}}
{{- if and $owned (ne .api "dra") }}
The device plugin API cannot set uid, gid or mode. Set `api: dra`, or remove them.
{{- end -}}
{{- if and (hasKey $entry "mode") (not (kindIs "string" $entry.mode)) (not (regexMatch "^([67][0-7]{2}|400|44[04])$" (toString $entry.mode))) }}
Helm has read the mode as {{ $entry.mode }}. Quote it, as in "0660".
{{- end -}}
{{- if .exposed -}}
{{- if eq (hasKey $entry "subsystem") (hasKey $entry "path") }}
An item of expose needs exactly one of subsystem and path. Give each an item of its own.
{{- else if and (hasKey $entry "path") $chooses }}
A path is one node. Remove name and index.
{{- else if and (eq (include "nodeplug.word" $entry.subsystem) "vfio") (or $chooses $oneFile) }}
A VFIO device needs all of its nodes. Remove name, index and mountPath.
{{- end -}}
{{- else if and $oneFile (has (include "nodeplug.word" $entry.all) $yes) }}
With all, the matches would share one mountPath. End it with "/", or leave it out.
{{- else if and $owned $isMount }}
A Mount has no uid, gid or mode. Remove them.
{{- end -}}
{{- end -}}

{{/* A line for each mistake in a `group`. It adds the `known` facts and the `count` to `sum`. */}}
{{- define "nodeplug.groupMistakes" -}}
{{- $group := .group -}}
{{- $lists := dict "cdi" (kindIs "slice" $group.cdi | ternary $group.cdi (list $group.cdi) | compact) -}}
{{- range list "paths" "usb" "match" "expose" -}}
{{- $_ := set $lists . (include "nodeplug.sections" (get $group .) | fromJsonArray) -}}
{{- end -}}
{{- $bySerial := eq (include "nodeplug.word" $group.identity) "serial" -}}
{{- $count := regexReplaceAll "^\\+?0*([0-9])" (include "nodeplug.word" $group.count | replace "_" "") "${1}" | int | max 1 -}}
{{- $_ := set .sum "count" (add .sum.count $count) -}}
{{- if regexMatch "^\\+?(0x)?[0_]+(\\.0+)?$" (include "nodeplug.word" $group.count) }}
The count is 0. Use a number from 1, or remove the group.
{{- end -}}
{{- if $lists.cdi }}{{ $_ := set .sum "known" (concat .sum.known (list "kind" "name")) }}{{ end -}}
{{- if gt (list $lists.paths $lists.usb $lists.match $lists.cdi | compact | len) 1 }}
A group has more than one of paths, usb, match and cdi. Give each a group of its own.
{{- else if and (not $lists.match) (or $lists.expose $bySerial) }}
The settings expose and identity need a match. Add one to the group.
{{- end -}}
{{- range kindIs "slice" $group.paths | ternary $group.paths (list $group.paths) -}}
{{- if and (kindIs "string" .) (or (kindIs "slice" $group.paths) (trim (toString .))) }}
An item of paths is the text {{ quote . }}. Write it as {path: {{ quote . }}}.
{{- end -}}
{{- end -}}
{{- $subsystems := list -}}
{{- range $lists.expose -}}
{{- $subsystems = append $subsystems (include "nodeplug.word" .subsystem) -}}
{{- include "nodeplug.placementMistakes" (dict "entry" . "api" $.api "exposed" true) -}}
{{- end -}}
{{- range $lists.paths }}{{ include "nodeplug.placementMistakes" (dict "entry" . "api" $.api) }}{{ end -}}
{{- range $match := $lists.match -}}
{{- $bus := include "nodeplug.word" .bus -}}
{{- $facts := get $.facts $bus -}}
{{- $_ := set $.sum "known" (concat $.sum.known $facts) -}}
{{- $selects := false -}}
{{- range list "vendor" "product" "serial" "port" "address" "class" "driver" "parent" "parentInterface" "vf" "type" -}}
{{- if ne (get $match (lower .) | toString) "" -}}
{{- $selects = true -}}
{{- if not (has . $facts) }}
A {{ upper $bus }} device has no {{ . }}. Remove it.
{{- end -}}
{{- end -}}
{{- end -}}
{{- if not $selects }}
This would match every {{ upper $bus }} device. Say which, as by its vendor, driver or type.
{{- end -}}
{{- if and $bySerial (ne $bus "usb") }}
A {{ upper $bus }} device has no serial. Remove identity.
{{- end -}}
{{- $foreign := eq $bus "usb" | ternary "vfio" "usb" -}}
{{- if has $foreign $subsystems }}
The subsystem {{ $foreign }} cannot be exposed on the {{ upper $bus }} bus. Expose another.
{{- else if and (gt $count 1) (or (has "vfio" $subsystems) (and (eq $bus "mdev") (not $subsystems))) }}
An IOMMU group cannot be shared. Remove count.
{{- end -}}
{{- end -}}
{{- end -}}

{{/* A line for each mistake in a `resource`. `seen` has, by name, whether one is on all nodes,
and `total` the counts of those that are. */}}
{{- define "nodeplug.resourceMistakes" -}}
{{- $resource := .resource -}}
{{- $api := include "nodeplug.word" ($resource.api | default .values.api) -}}
{{- $name := toString $resource.name | trim | trimPrefix (print .values.domain "/") -}}
{{- $everywhere := kindIs "slice" $resource.nodes | ternary $resource.nodes (list $resource.nodes) | compact | empty -}}
{{- if and (hasKey .seen $name) (or $everywhere (get .seen $name)) }}
{{ $name }} is defined twice. Put the groups of both under one name, or give each its own nodes.
{{- end -}}
{{- $_ := set .seen $name $everywhere -}}
{{- if regexMatch "kubernetes\\.io/|^requests\\." (contains "/" $name | ternary $name (print .values.domain "/")) }}
Kubernetes reserves that domain. Use another.
{{- end -}}
{{- if and (eq $api "dra") (or (gt (len .values.domain) 63) (gt (len $name) 64)) }}
Under DRA the domain may have 63 characters, and the name 64. Shorten them.
{{- end -}}
{{- $sum := dict "count" 0 "known" (list "id" "path" "containerPath") -}}
{{- range include "nodeplug.sections" $resource.groups | fromJsonArray -}}
{{- include "nodeplug.groupMistakes" (dict "group" . "api" $api "sum" $sum "facts" $.facts) -}}
{{- end -}}
{{- if gt $sum.count 75000 }}
The counts add up to more than 75000. Lower them.
{{- else if and $everywhere (le .total 100000) -}}
{{- $_ := set . "total" (add .total $sum.count) -}}
{{- if gt .total 100000 }}
With this resource, a node's counts come to more than 100000. Lower them.
{{- end -}}
{{- end -}}
{{- range $variable, $template := $resource.env -}}
{{- range regexFindAll "\\{\\{|\\}\\}|\\{\\w+\\}" (toString $template) -1 -}}
{{- if not (has (trimAll "{}" .) (append $sum.known "")) }}
{{ $variable }} uses {{ . }}, which is no fact of these devices. They have {{ uniq $sum.known | join ", " }}.
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- define "nodeplug.checkDevices" -}}
{{- $shared := dict "values" .Values "facts" (.Files.Get "facts.json" | fromJson) "seen" dict "total" 0 -}}
{{- $lines := list -}}
{{- range $index, $resource := include "nodeplug.sections" .Values.devices | fromJsonArray -}}
{{- range include "nodeplug.resourceMistakes" (set $shared "resource" $resource) | splitList "\n" | compact | uniq -}}
{{- $lines = append $lines (printf "- at '/devices/%d': %s" $index .) -}}
{{- end -}}
{{- end -}}
{{- if $lines }}{{ fail (print "The agent would refuse these values:\n" (join "\n" $lines)) }}{{ end -}}
{{- end -}}
