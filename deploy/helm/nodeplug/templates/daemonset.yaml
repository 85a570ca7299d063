{{- $offer := include "nodeplug.offer" . | fromJson }}
{{- include "nodeplug.check" . }}
{{- $storage := include "nodeplug.storage" . | fromJson }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $surge := not (or $offer.devicePlugin .Values.hostNetwork .Values.nri.enabled (semverCompare "<1.33-0" .Capabilities.KubeVersion.Version)) }}
{{- /* Beside the device plugin that it replaces, a DRA driver would offer the same devices. */}}
{{- with and $surge (lookup "apps/v1" "DaemonSet" .Release.Namespace (include "nodeplug.name" .)) }}
{{- range .spec.template.spec.volumes }}
{{- if and (hasSuffix "device-plugins" .name) (eq (toString (.hostPath).type) "Directory") }}
{{- $surge = false }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nodeplug.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nodeplug.selector" . | nindent 6 }}
  updateStrategy:
    {{- if .Values.updateStrategy }}
    {{- toYaml .Values.updateStrategy | nindent 4 }}
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ ternary 1 0 $surge }}, maxUnavailable: {{ ternary 0 1 $surge }}}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "nodeplug.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "nodeplug.account" . }}
      # The API server fills in this old name of the field, and it would outlast a rollback.
      serviceAccount: {{ include "nodeplug.account" . }}
      automountServiceAccountToken: {{ or $offer.dra (not (empty .Values.rbac.extraRules)) }}
      enableServiceLinks: false
      {{- range $key := list "priorityClassName" "hostNetwork" "hostPID" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if hasKey .Values "terminationGracePeriodSeconds" }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.initContainers }}
      initContainers:
        {{- range . }}
        {{- $own := empty .image | ternary (dict "image" $image "imagePullPolicy" $.Values.image.pullPolicy) dict }}
        {{- merge (deepCopy .) $own | list | toYaml | nindent 8 }}
        {{- end }}
      {{- end }}
      containers:
        - name: nodeplug
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if .Values.driver.target }}
            - {{ .Values.driver.target | quote }}
            {{- else }}
            - --config=/etc/nodeplug/config.yaml
            - --domain={{ .Values.domain }}
            {{- end }}
            - --api={{ include "nodeplug.api" . }}
            - --listen=:{{ .Values.port }}
            - --log-level={{ .Values.logLevel }}
            - --plugin-directory=/var/lib/kubelet/device-plugins
            - {{ print "--host-plugin-directory=" (clean .Values.pluginDirectory) | quote }}
            - {{ print "--kubelet-root=" (clean .Values.kubeletRoot) | quote }}
            {{- range $storage.flags }}
            - {{ quote . }}
            {{- end }}
            {{- range $name, $value := .Values.driver.options }}
            {{- /* The kubelet would expand $(NAME), and reads $$ as $. */}}
            - {{ print "--option=" $name "=" (kindIs "string" $value | ternary $value (toRawJson $value)) | replace "$" "$$" | quote }}
            {{- end }}
            {{- if .Values.driver.deviceMetadata }}
            - --device-metadata
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.port }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            {{- merge (deepCopy (.Values.startupProbe | default dict)) (dict "periodSeconds" 1 "timeoutSeconds" 5 "failureThreshold" 120) | toYaml | nindent 12 }}
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- if .Values.resources }}
            {{- toYaml .Values.resources | nindent 12 }}
            {{- else }}
            requests: {cpu: 10m, memory: {{ ternary "96Mi" "64Mi" $offer.dra }}}
            limits: {memory: {{ ternary "192Mi" "128Mi" $offer.dra }}}
            {{- end }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          # The default path is in /dev, which here is the host's and read-only.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- toYaml $storage.mounts | nindent 12 }}
      volumes:
        {{- toYaml $storage.volumes | nindent 8 }}
