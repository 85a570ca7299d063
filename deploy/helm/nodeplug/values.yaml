# `api`, `domain` and `devices` are the agent's configuration, so its file can be a values file.

# device-plugin or dra (Kubernetes 1.32 and newer).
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
  # Keywords for its constructor, as in {wipe_seconds: 5, cards: [a, b]}.
  options: {}
  # Whether it reports a device's status, which needs the right to write claims' status.
  writesStatus: false
  # Mounts the standard metadata file into containers, as KubeVirt needs. DRA only; the agent too.
  deviceMetadata: false

# For a NetworkDriver: mounts the runtime's NRI socket and the pods' network namespaces.
nri:
  enabled: false
  # The host's directory with nri.sock.
  directory: /var/run/nri
  # Where the runtime keeps the namespaces. It is mounted at the same path.
  namespaces: /var/run/netns
  # Or Bidirectional, for a privileged driver that makes mounts of its own there.
  propagation: HostToContainer

deviceClasses:
  # One for each resource under DRA. An equal one that exists, as of another release, is shared.
  create: true
  # Whether `limits: {devic.es/fuse: 1}` gets a DRA device too: true, false, or auto for
  # Kubernetes 1.36 and newer. 1.34 and 1.35 need true, and the gate DRAExtendedResource.
  extendedResourceName: auto

serviceAccount:
  create: true
  # The release's name if empty. Its token is mounted only under DRA, or with rbac.extraRules.
  name: ""
  annotations: {}
rbac:
  # More rules for the account's ClusterRole.
  extraRules: []
  # A read-only ClusterRole for people who run `nodeplug status` and `nodeplug doctor`.
  reader:
    create: false
    # Every pod's log. The doctor reads the end of a crashing plugin's.
    logs: false
    # The kubelets' own API, for their metrics. It also allows running commands in any container.
    nodeProxy: false
# Lets the account use OpenShift's `privileged` security context constraint.
openShift: false

# No image is published: build the Containerfile and push it where your nodes can pull it.
image:
  repository: localhost/nodeplug
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The kubelet's --root-dir. DRA cannot work with a wrong one.
#   k3s and most others: the default
#   k0s:      /var/lib/k0s/kubelet
#   MicroK8s: /var/snap/microk8s/common/var/lib/kubelet
kubeletRoot: /var/lib/kubelet
# The kubelet keeps this directory here, whatever its --root-dir.
pluginDirectory: /var/lib/kubelet/device-plugins
# A directory in which the container runtime looks for CDI specs.
cdiDirectory: /var/run/cdi
# The runtime is asked whether CDI is on, and whether the containers of a deleted pod still run.
runtime:
  # Its CRI socket on the host, whose directory is mounted. If empty, all of /run is, read-only, and
  # the socket is found there. MicroK8s has it elsewhere, and is known by its kubeletRoot.
  socket: ""
  # CDI is on: mount nothing, and do not ask. If that is wrong, pods start without their devices.
  # The device of a force-deleted pod then counts as free at once.
  assumeCdi: false
# Host directories outside /dev that `devices` names. They are mounted read-only, at the same path.
hostPaths: []

logLevel: info
# Serves /health, /ready and /metrics.
port: 8080
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
# Alerts, for the Prometheus operator.
prometheusRule:
  enabled: false
  labels: {}
  # How long a fault must last.
  for: 5m
  # How long a device that has gone counts as missing.
  missingFor: 1d
# dashboard.json in a ConfigMap, with the label by which Grafana's sidecar finds it.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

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
# Where SELinux is enforced, an ordinary container may not touch the kubelet's sockets.
podSecurityContext:
  seLinuxOptions:
    type: spc_t

# The time that a driver's `start` may take is periodSeconds times failureThreshold.
startupProbe:
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
# Raise it above the time of the longest hook, so that an update does not cut one short.
terminationGracePeriodSeconds: 30
# Run first, as to load a kernel module. One without an `image` gets the plugin's.
initContainers: []

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
hostNetwork: false
hostPID: false
podAnnotations: {}
podLabels: {}
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
