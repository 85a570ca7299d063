# The agent, offering /dev/fuse with `api: device-plugin`. Build the Containerfile and put your image below.
# Rendered from deploy/helm/nodeplug by `make manifests`, for Kubernetes 1.34.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodeplug
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodeplug
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
data:
  config.yaml: |
    devices:
    - groups:
      - count: 10
        paths:
        - path: /dev/fuse
      name: fuse
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeplug
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeplug
      app.kubernetes.io/instance: "nodeplug"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: nodeplug
        app.kubernetes.io/name: nodeplug
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: nodeplug
      # The API server fills in this old name of the field, and it would outlast a rollback.
      serviceAccount: nodeplug
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      terminationGracePeriodSeconds: 30
      securityContext:
        seLinuxOptions:
          type: spc_t
      containers:
        - name: nodeplug
          image: "localhost/nodeplug:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/nodeplug/config.yaml
            - --domain=devic.es
            - --api=device-plugin
            - --listen=:8080
            - --log-level=info
            - --plugin-directory=/var/lib/kubelet/device-plugins
            - "--host-plugin-directory=/var/lib/kubelet/device-plugins"
            - "--kubelet-root=/var/lib/kubelet"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 120
            periodSeconds: 1
            timeoutSeconds: 5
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
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsUser: 0
            seccompProfile:
              type: RuntimeDefault
          # The default path is in /dev, which here is the host's and read-only.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - mountPath: /etc/nodeplug
              name: config
              readOnly: true
            - mountPath: /dev
              name: dev
              readOnly: true
            - mountPath: /var/lib/kubelet/device-plugins
              name: device-plugins
            - mountPath: /var/lib/kubelet/plugins_registry
              name: registry
            - mountPath: /var/lib/kubelet/plugins/devic.es
              name: state
            - mountPath: /var/run/cdi
              name: cdi
            - mountPath: /var/lib/kubelet/pod-resources
              name: pod-resources
              readOnly: true
            - mountPath: /host/run
              name: runtime
              readOnly: true
              recursiveReadOnly: IfPossible
      volumes:
        - configMap:
            name: nodeplug
          name: config
        - hostPath:
            path: /dev
            type: Directory
          name: dev
        - hostPath:
            path: /var/lib/kubelet/device-plugins
            type: Directory
          name: device-plugins
        - hostPath:
            path: /var/lib/kubelet/plugins_registry
            type: DirectoryOrCreate
          name: registry
        - hostPath:
            path: /var/lib/kubelet/plugins/devic.es
            type: DirectoryOrCreate
          name: state
        - hostPath:
            path: /var/run/cdi
            type: DirectoryOrCreate
          name: cdi
        - hostPath:
            path: /var/lib/kubelet/pod-resources
            type: DirectoryOrCreate
          name: pod-resources
        - hostPath:
            path: /run
            type: Directory
          name: runtime
