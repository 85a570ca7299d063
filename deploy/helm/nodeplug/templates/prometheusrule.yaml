{{- if .Values.prometheusRule.enabled }}
{{- /* A DaemonSet's pod has up to 58 characters of its name and a dash, and then five more. */}}
{{- $pods := printf "namespace=%q, pod=~\"%s[a-z0-9]{5}\"" .Release.Namespace (print (include "nodeplug.name" .) "-" | trunc 58) }}
{{- $devices := printf "{__name__=~\"(nodeplug|generic_device_plugin)_devices\", %s}" $pods }}
{{- $most := printf "max without (instance) (max_over_time(%s[%s]))" $devices .Values.prometheusRule.missingFor }}
{{- $alerts := list
  (list "NodeplugDown" "critical" (printf "up{%s} == 0" $pods)
    "The plugin does not answer"
    "New pods get no devices from it. Its log, or the previous container's, gives the cause.")
  (list "NodeplugNotReady" "critical" (printf "nodeplug_ready{%s} == 0" $pods)
    "The plugin is not ready"
    "Its /ready and its log say why.")
  (list "NodeplugConfigurationRefused" "warning" (printf "nodeplug_config_in_use{%s} == 0" $pods)
    "The agent has refused its configuration"
    "An older one serves, but the agent could not start again. Its log gives the line and the fix.")
  (list "NodeplugDeviceMissing" "warning" (printf "%s - (max without (instance) (%s) or %s * 0) > 0 and on (namespace, pod) up == 1" $most $devices $most)
    "{{ $labels.resource }} has {{ $value }} fewer than before"
    "A device was unplugged, or the configuration offers fewer.")
  (list "NodeplugDeviceUnhealthy" "warning" (printf "nodeplug_unhealthy_devices{%s} > 0" $pods)
    "{{ $labels.resource }} has {{ $value }} unhealthy"
    "The metric nodeplug_device_healthy names the devices, and the log gives the reason.")
  (list "NodeplugDeviceStale" "warning" (printf "nodeplug_stale_devices{%s} > 0" $pods)
    "A container has a stale node of {{ $labels.resource }}"
    "Its device was unplugged while it ran. Restart the container that the log names.")
  (list "NodeplugDeviceWithheld" "warning" (printf "nodeplug_withheld_devices{%s} > 0" $pods)
    "{{ $labels.resource }} has {{ $value }} withheld"
    "A hook is slow or stuck, a device is invalid or waits for a holder, or CDI is off. The log says which.")
}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "nodeplug.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "nodeplug.labels" . | fromYaml) (.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  groups:
    - name: {{ include "nodeplug.clusterName" . }}
      rules:
        {{- range $alerts }}
        - alert: {{ index . 0 }}
          expr: {{ index . 2 | quote }}
          for: {{ $.Values.prometheusRule.for }}
          labels:
            severity: {{ index . 1 }}
          annotations:
            summary: {{ print (index . 3) " on {{ or $labels.node $labels.pod }}" | quote }}
            description: {{ index . 4 | quote }}
        {{- end }}
{{- end }}
