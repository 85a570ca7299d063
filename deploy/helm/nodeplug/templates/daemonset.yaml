{{- $offer := include "nodeplug.offer" . | fromJson }}
{{- $root := clean .Values.kubeletRoot }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "nodeplug.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "nodeplug.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "nodeplug.selector" . | nindent 6 }}
  updateStrategy:
    {{- if .Values.updateStrategy }}
    {{- toYaml .Values.updateStrategy | nindent 4 }}
    {{- else if or $offer.devicePlugin .Values.hostNetwork (semverCompare "<1.33-0" .Capabilities.KubeVersion.Version) }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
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
      {{- if $offer.dra }}
      serviceAccountName: {{ include "nodeplug.name" . }}
      {{- end }}
      automountServiceAccountToken: {{ not (empty $offer.dra) }}
      enableServiceLinks: false
      {{- range $key := list "priorityClassName" "hostNetwork" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: nodeplug
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if .Values.driver.target }}
            - {{ .Values.driver.target | quote }}
            {{- else }}
            - --config=/etc/nodeplug/config.yaml
            - --domain={{ .Values.domain }}
            {{- end }}
            - --api={{ .Values.api }}
            - --listen=:{{ .Values.port }}
            - --log-level={{ .Values.logLevel }}
            {{- if $offer.devicePlugin }}
            - --plugin-directory=/var/lib/kubelet/device-plugins
            {{- end }}
            {{- if $offer.dra }}
            - {{ print "--kubelet-root=" $root | quote }}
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
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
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
            requests: {cpu: 10m, memory: {{ empty $offer.dra | ternary "64Mi" "96Mi" }}}
            limits: {memory: {{ empty $offer.dra | ternary "128Mi" "192Mi" }}}
            {{- end }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          # The default path is in /dev, which here is the host's and read-only.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: dev, mountPath: /dev, readOnly: true}
            {{- if not .Values.driver.target }}
            - {name: config, mountPath: /etc/nodeplug, readOnly: true}
            {{- end }}
            {{- if $offer.devicePlugin }}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            {{- end }}
            {{- if $offer.dra }}
            - {name: registry, mountPath: {{ print $root "/plugins_registry" | quote }}}
            - {name: state, mountPath: {{ print $root "/plugins/" .Values.domain | quote }}}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- end }}
            {{- range $index, $path := .Values.hostPaths }}
            - {name: host-{{ $index }}, mountPath: {{ quote $path }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        {{- if not .Values.driver.target }}
        - name: config
          configMap: {name: {{ include "nodeplug.name" . }}}
        {{- end }}
        {{- if $offer.devicePlugin }}
        - name: device-plugins
          hostPath: {path: {{ quote .Values.pluginDirectory }}, type: Directory}
        {{- end }}
        {{- if $offer.dra }}
        - name: registry
          hostPath: {path: {{ print $root "/plugins_registry" | quote }}, type: Directory}
        - name: state
          hostPath: {path: {{ print $root "/plugins/" .Values.domain | quote }}, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: {{ quote .Values.cdiDirectory }}, type: DirectoryOrCreate}
        {{- end }}
        {{- range $index, $path := .Values.hostPaths }}
        - name: host-{{ $index }}
          hostPath: {path: {{ quote $path }}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
