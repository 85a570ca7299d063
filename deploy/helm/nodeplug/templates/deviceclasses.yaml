{{- range (include "nodeplug.offer" . | fromJson).dra }}
---
apiVersion: resource.k8s.io/{{ semverCompare "<1.34-0" $.Capabilities.KubeVersion.Version | ternary "v1beta1" "v1" }}
kind: DeviceClass
metadata:
  name: {{ include "nodeplug.deviceClass" (dict "name" . "domain" $.Values.domain) }}
  labels:
    {{- include "nodeplug.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == {{ quote $.Values.domain }} &&
          device.attributes[{{ quote $.Values.domain }}].resource == {{ quote . }}
{{- end }}
