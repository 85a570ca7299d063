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
      # The API server fills in this old name of the field, and it would outlast a rollback.
      serviceAccount: nodeplug
      automountServiceAccountToken: true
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
            - --api=dra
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
            type: DirectoryOrCreate
          name: device-plugins
        - hostPath:
            path: /var/lib/kubelet/plugins_registry
            type: Directory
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
          device.driver == "devic.es" && device.attributes["devic.es"].resource == "fuse"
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
