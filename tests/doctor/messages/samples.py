"""A wording of each known message."""

REG = "/var/lib/kubelet/plugins_registry/a-reg.sock"
DP = "/var/lib/kubelet/device-plugins/a.sock"
KUBELET = "/var/lib/kubelet/device-plugins/kubelet.sock"
REFUSED = "RegisterPlugin error -- plugin validation failed with err: "
REJECTED = "Pod was rejected: Allocate failed due to {}, which is unexpected"
PREPARE = "Failed to prepare dynamic resources: prepare dynamic resources: "

# ID, subject, message
MESSAGES = [
    ("dra-gate-off", REG, f"RegisterPlugin error -- failed to send error at socket {REG}, err: "
        f"no handler registered for plugin type: DRAPlugin at socket {REG}"),
    ("dra-gate-leftover", "", "failed to set feature gates from initial flags-based config: "
        "unrecognized feature gate: DynamicResourceAllocation"),
    ("plugin-type-unknown", "/r/x", "no handler registered for plugin type: DRA at socket /r/x"),
    ("dra-version-mismatch", "a.io", REFUSED + "invalid supported gRPC versions of DRA driver "
        "plugin a.io at endpoint /x: empty list of supported gRPC services"),
    ("kubernetes-too-old", "", REFUSED + 'Validation for DRA plugin "a.io" failed. None of the '
        'versions specified ["v1.DRAPlugin"] are supported.'),
    ("device-plugin-version", "", 'requested API version "v1" is not supported by kubelet.'),
    ("resource-name-invalid", "gpu", 'the ResourceName "gpu" is invalid'),
    ("already-registered", DP, f"device plugin already connected: {DP}"),
    ("registered-before-serving", DP,
        f'err="failed to dial device plugin: context deadline exceeded" path="{DP}"'),
    ("authority-rejected", REG, f"failed to get plugin info using RPC GetInfo at socket {REG}, "
        "err: stream terminated by RST_STREAM with error code: PROTOCOL_ERROR"),
    ("too-many-pings", "", 'GOAWAY ENHANCE_YOUR_CALM, debug data: "too_many_pings"'),
    ("options-failed", "", "failed to get device plugin options: rpc error: code = Unimplemented "
        "desc = method GetDevicePluginOptions not implemented"),
    ("device-list-too-large", "a.io/mem", '"ListAndWatch ended unexpectedly for device plugin" '
        'err="received message larger than max (5000000 vs. 4194304)" resource="a.io/mem"'),
    ("kubelet-unreachable", "/var/lib/kubelet/device-plugins/kubelet.sock",
        "dial unix /var/lib/kubelet/device-plugins/kubelet.sock: connect: connection refused"),
    ("socket-path-too-long", REG, f"listen unix {REG}: bind: invalid argument"),
    ("getinfo-failed", REG, f"failed to get plugin info using RPC GetInfo at socket {REG}, err: x"),
    ("registration-refused", "", REFUSED + "something new"),
    ("stream-ended", "a.io/b",
        '"ListAndWatch ended unexpectedly for device plugin" err="EOF" resource="a.io/b"'),
    ("socket-dead", REG, f"dial unix {REG}: connect: connection refused"),
    ("admission-stuck", "", "k8s.io/kubernetes/pkg/kubelet/cm/devicemanager.(*endpointImpl)"
        ".allocate(0xc000, {0xc001, 0x1, 0x1})"),
    ("no-healthy-devices", "a.io/b",
        REJECTED.format("no healthy devices present; cannot allocate unhealthy devices a.io/b")),
    ("no-healthy-devices", "a.io/b",
        REJECTED.format("requested number of devices unavailable for a.io/b. Requested: 1")),
    ("allocate-empty", "", REJECTED.format("no containers return in allocation response &{}")),
    ("prefer-failed", "", REJECTED.format("device plugin GetPreferredAllocation rpc failed")),
    ("allocate-failed", "", REJECTED.format("rpc error: code = Unknown desc = busy")),
    ("prestart-failed", "", "device plugin PreStartContainer rpc failed with err: no"),
    ("driver-not-registered", "a.io", PREPARE + "DRA driver a.io is not registered"),
    ("driver-not-registered", "a.io",
        "plugin name a.io not found in the list of registered DRA plugins"),
    ("kubelet-skips-claims", "c1", "internal error: unable to get claim info for ResourceClaim c1"),
    ("kubelet-duplicates-health", "", "is invalid: status.containerStatuses[0]"
        ".allocatedResourcesStatus[0].resources[1].resourceID: Duplicate value"),
    ("claim-replaced", "c1", "old ResourceClaim with same name c1 and different UID 1 still"),
    ("claim-not-reserved", "c1", "pod p (1) is not allowed to use ResourceClaim c1 (2)"),
    ("claims-unanswered", "", PREPARE + "NodePrepareResources skipped 1 ResourceClaims"),
    ("service-unimplemented", "v1alpha1.DRAResourceHealth",
        "rpc error: code = Unimplemented desc = unknown service v1alpha1.DRAResourceHealth"),
    ("cdi-unresolvable", "a.io/b=c", "CDI injection failed: unresolvable CDI devices a.io/b=c"),
    ("not-a-device-node", "/dev/serial/by-id/x",
        'failed to stat CDI host device "/dev/serial/by-id/x": not a device node'),
    ("device-node-missing", "/dev/ttyUSB0",
        'failed to stat CDI host device "/dev/ttyUSB0": no such file or directory'),
    ("iommu-group-not-viable", "group 12", "vfio 0000:01:00.0: group 12 is not viable"),
    ("checkpoint-corrupt", "dra_manager_state",
        "failed to get checkpoint dra_manager_state: checkpoint is corrupted"),
    ("slice-fields-dropped", "DRADeviceTaints", "some fields were dropped by the apiserver, "
        "probably because these features are disabled: DRADeviceTaints"),
    ("rbac-denied", "system:serviceaccount:a:b",
        'resourceslices.resource.k8s.io is forbidden: User "system:serviceaccount:a:b" cannot'),
    ("dra-api-not-served", "v1beta1.ResourceSlice", "failed to list *v1beta1.ResourceSlice: "
        "the server could not find the requested resource"),
    ("prepare-timeout", "", PREPARE + "NodePrepareResources: rpc error: code = DeadlineExceeded"),
    ("prepare-failed", "c1", PREPARE + "NodePrepareResources failed for ResourceClaim c1: busy"),
    ("unprepare-failed", "ns/c1", "NodeUnprepareResources failed for claim ns/c1: busy"),
    ("kubelet-socket-denied", KUBELET, f"dial unix {KUBELET}: connect: permission denied"),
    ("socket-taken-for-host", "", "failed to register with kubelet service: rpc error: code = "
        "Unavailable desc = name resolver error: produced zero addresses"),
    ("register-timeout", "", "Could not register device plugin: context deadline exceeded"),
    ("inotify-exhausted", "", "failed to create FS watcher: too many open files"),
    ("pod-security-denied", "", 'pods "a" is forbidden: violates PodSecurity "baseline:latest"'),
    ("kvm-not-offered", "", "0/1 nodes are available: 1 Insufficient devices.kubevirt.io/kvm."),
    ("resource-insufficient", "", "0/1 nodes are available: 1 Insufficient a.io/gpu."),
    ("class-missing", "a.io", "request gpu: device class a.io does not exist"),
    ("selector-failed", "", "claim ns/a: selector #0: CEL runtime error: no such key: model"),
    ("claims-unallocatable", "", "0/1 nodes are available: 1 cannot allocate all claims."),
    ("claim-being-allocated", "", "resourceclaim ns/a is in the process of being allocated"),
    ("scheduler-scores-claims", "", "number of allocations 1 is smaller than number of claims 2"),
    ("checkpoint-disk-full", "", 'failed to write checkpoint file "kubelet_internal_checkpoint": '
        "no space left on device"),
    ("topology-mismatch", "", "Resources cannot be allocated with Topology locality"),
    ("admission-error", "", "app   0/1   UnexpectedAdmissionError   0   5m"),
    ("kubelet-claim-unknown", "", 'unprepare resource claim: pod "ns/a": ResourceClaim not '
        "created yet"),
    ("device-still-prepared", "gpu-0", "requested device gpu-0 is already allocated to different "
        "claim 1"),
    ("claim-source-missing", "", "must specify one of: `resourceClaimName`, "
        "`resourceClaimTemplateName`"),
    ("nvidia-version-mismatch", "", "Failed to initialize NVML: Driver/library version mismatch"),
    ("nvidia-driver-not-loaded", "", "initialization error: nvml error: driver not loaded"),
    ("nvidia-library-missing", "", "Failed to initialize NVML: could not load NVML library."),
    ("nvidia-gpu-lost", "", REJECTED.format("rpc error: desc = nvml: GPU is lost")),
    ("nvidia-access-lost", "", "Failed to initialize NVML: Unknown Error"),
    ("nvidia-xid", "Xid=79", "XidCriticalError: Xid=79 on Device=GPU-1; marking device as "
        "unhealthy."),
    ("nvidia-driver-too-old", "", "requirement error: unsatisfied condition: cuda>=12.4"),
    ("nvidia-device-unknown", "", "nvidia-container-cli: device error: GPU-1: unknown device"),
    ("nvidia-mig-denied", "", "error getting memory info: Insufficient Permissions"),
    ("nvidia-mig-unconfigured", "", "at least one device with migEnabled=true was not configured "
        "correctly"),
    ("nvidia-links-uneven", "", "all P2PLinks between 2 GPUs should be bidirectional"),
    ("nvidia-fabric-manager", "", "Error 802: system not yet initialized"),
    ("nvidia-kernel-unknown", "", "Could not resolve Linux kernel version"),
    ("nvidia-dev-char-links", "", "error creating symlink creator: failed to load NVIDIA kernel"),
    ("nvidia-driver-root-empty", "", "lstat /run/nvidia/driver/dev/nvidiactl: no such file"),
    ("nvidia-driver-pod-crashing", "", "nvidia-driver-daemonset-a   0/1   CrashLoopBackOff   5"),
    ("amd-driver-missing", "", "Unable to open /dev/kfd read-write: No such file or directory"),
    ("amd-gpu-unsupported", "", "Unable to open /dev/kfd read-write: Cannot allocate memory"),
    ("drm-absent", "", "Can't read sysfs folder: open /sys/class/drm: no such file or directory"),
    ("sysfs-write-denied", "", "open /sys/bus/pci/drivers/a/unbind: permission denied"),
    ("sgx-unavailable", "", "Failed to open Intel SGX device."),
    ("sriov-pool-empty", "vfs", "no devices in device pool, skipping creating resource server "
        "for vfs"),
    ("pci-driver-unbound", "0000:01:00.1", "error getting driver info for device 0000:01:00.1 "
        "readlink"),
    ("sriov-vf-not-passed", "", "SRIOV-CNI failed to load netconf: LoadConf(): VF pci addr is "
        "required"),
    ("sriov-no-physical-function", "", "lstat /sys/bus/pci/devices/a/physfn/net: no such file"),
    ("sriov-vfs-not-created", "", "not enough MMIO resources for SR-IOV"),
    ("memlock-too-low", "", "vfio_pin_pages_remote: RLIMIT_MEMLOCK (65536) exceeded"),
    ("kubevirt-device-not-passed", "", "the number of GPU/s do not match the number of devices"),
    ("kubevirt-device-not-permitted", "a.io/b", "GPU a.io/b is not permitted in "
        "permittedHostDevices configuration"),
    ("hami-node-locked", "n1", "node n1 has been locked within 5 minutes"),
    ("hami-no-fit", "", "Warning  FilteringFailed  5s  hami-scheduler  no available node"),
    ("hami-library-missing", "", "object '/usr/local/vgpu/libvgpu.so' from /etc/ld.so.preload "
        "cannot be preloaded"),
    ("hami-glibc", "", "/usr/local/vgpu/libvgpu.so: undefined symbol: _dl_sym"),
    ("hami-cache-denied", "", "Fail to open shrreg /tmp/vgpu/a.cache: errno=13"),
    ("cdi-spec-unreadable", "/etc/cdi/a.json", 'failed to parse CDI Spec "/etc/cdi/a.json"'),
    ("cdi-management-device", "", "unresolvable CDI devices management.nvidia.com/gpu=GPU-1"),
    ("device-link-dangling", "/dev/a/b", 'failed to mkdir "/dev/a/b": mkdir /dev/a/b: file exists'),
    ("runtime-handler-missing", "nvidia", 'no runtime for "nvidia" is configured'),
    ("runtime-binary-missing", "/bin/a-runtime", "fork/exec /bin/a-runtime: no such file"),
    ("host-path-mismatch", "/dev/ttyACM0", "hostPath type check failed: /dev/ttyACM0 is not a "
        "character device"),
    ("hami-node-locked", "node-1", "node node-1 is locked: node lock contention"),
    ("sgx-unavailable", "", "error: Cannot open SGX driver device."),
    ("nvidia-mig-unconfigured", "", "must be configured with the same migEnabled value"),
    ("tun-not-permitted", "", 'tstun.New("tailscale0"): operation not permitted'),
    ("device-not-permitted", "/dev/fuse", "failed to open /dev/fuse: Operation not permitted"),
    ("device-permission-denied", "/dev/video0", "Permission denied: '/dev/video0'"),
    ("device-busy", "/dev/video0", "/dev/video0: Device or resource busy"),
    ("device-absent", "/dev/ttyACM0", "No such file or directory, cannot open /dev/ttyACM0"),
    ("video-device-unusable", "/dev/dri/card0", "No VA display found for device /dev/dri/card0."),
    ("cdi-off-by-default", "", "this node runs containerd 1.7.24, which has CDI off by default."),
    ("module-unsigned", "", "modprobe: could not insert 'nvidia': Key was rejected by service"),
]  # fmt: skip
