# The agent, offering /dev/fuse with `api: dra`. Build the Containerfile and put your image below.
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodeplug.kube-system
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodeplug.kube-system
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nodeplug.kube-system
subjects:
  - kind: ServiceAccount
    name: nodeplug
    namespace: "kube-system"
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
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: nodeplug
        app.kubernetes.io/name: nodeplug
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: nodeplug
      automountServiceAccountToken: true
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
        - name: nodeplug
          image: "localhost/nodeplug:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/nodeplug/config.yaml
            - --domain=devic.es
            - --api=dra
            - --listen=:8080
            - --log-level=info
            - "--kubelet-root=/var/lib/kubelet"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: http, containerPort: 8080}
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
            requests: {cpu: 10m, memory: 96Mi}
            limits: {memory: 192Mi}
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
            - {name: dev, mountPath: /dev, readOnly: true}
            - {name: config, mountPath: /etc/nodeplug, readOnly: true}
            - {name: registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: state, mountPath: "/var/lib/kubelet/plugins/devic.es"}
            - {name: cdi, mountPath: /var/run/cdi}
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: config
          configMap: {name: nodeplug}
        - name: registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}
        - name: state
          hostPath: {path: "/var/lib/kubelet/plugins/devic.es", type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: fuse.devic.es
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "devic.es" &&
          device.attributes["devic.es"].resource == "fuse"
---
# RBAC cannot say "only on this node". A pod's token names its node, and this policy checks it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodeplug.kube-system
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: is-the-driver
      expression: >-
        request.userInfo.username ==
        "system:serviceaccount:kube-system:nodeplug"
  variables:
    - name: node
      expression: >-
        request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    - name: versions
      expression: "[object, oldObject].filter(version, version != null)"
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: this token is not bound to a pod on a node
    - expression: >-
        request.resource.resource != "resourceslices" || variables.versions.all(slice,
        slice.spec.driver == "devic.es" && slice.spec.?nodeName.orValue("") == variables.node)
      reason: Forbidden
      messageExpression: >-
        "this pod may write only the slices of devic.es on node " + variables.node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodeplug.kube-system
  labels:
    app.kubernetes.io/name: nodeplug
    app.kubernetes.io/instance: "nodeplug"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: nodeplug.kube-system
  validationActions: [Deny]
