# With deploy/device-plugin.yaml: a pod that asks for a device as an extended resource.
apiVersion: v1
kind: Pod
metadata:
  name: fuse-by-resource
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [ls, -l, /dev/fuse]
      resources:
        limits:
          devic.es/fuse: 1
