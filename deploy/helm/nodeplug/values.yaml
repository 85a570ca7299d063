# `api`, `domain` and `devices` are the agent's configuration, so its file can be a values file.

# device-plugin or dra (Kubernetes 1.32 and newer). Drain the nodes before changing it.
api: device-plugin
# The domain of the resources, and the DRA driver's name. For an SDK driver, its `name`.
domain: devic.es
# Running agents take up a change. Quote IDs: Helm reads 0403 and 1e10 as numbers.
devices:
  - name: fuse
    groups:
      - count: 10
        paths:
          - path: /dev/fuse

# Runs an SDK driver from your own image, instead of the agent.
driver:
  # As for `nodeplug serve`: /foo.py, /foo.py:Foo or module:Foo.
  target: ""
  # Its resources, as {name: foo} or {name: foo, api: dra}. Each one under DRA gets a DeviceClass.
  resources: []
  # Whether its `prepare` returns Edits(status=...), which needs the right to write claims' status.
  writesStatus: false

# No image is published: build the Containerfile and push it where your nodes can pull it.
image:
  repository: localhost/nodeplug
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The kubelet's --root-dir. Only DRA uses it.
#   k3s and most others: the default
#   k0s:      /var/lib/k0s/kubelet
#   MicroK8s: /var/snap/microk8s/common/var/lib/kubelet
kubeletRoot: /var/lib/kubelet
# The kubelet keeps this directory here, whatever its --root-dir.
pluginDirectory: /var/lib/kubelet/device-plugins
# A directory in which the container runtime looks for CDI specs.
cdiDirectory: /var/run/cdi
# Host directories outside /dev that `devices` names. They are mounted read-only, at the same path.
hostPaths: []

logLevel: info
# Serves /health, /ready and /metrics.
port: 8080
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# If empty: 64Mi with a limit of 128Mi, or under DRA 96Mi and 192Mi. There is no CPU limit, since
# a throttled plugin delays every new pod on its node.
resources: {}
# If empty: one node at a time, with a surge where all resources use DRA on 1.33 or newer.
updateStrategy: {}

# Root, because the kubelet's directories are root's, but with no capability. The agent never opens
# a device; a driver that does needs `privileged: true` and `allowPrivilegeEscalation: true`.
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
hostNetwork: false
podAnnotations: {}
podLabels: {}
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
