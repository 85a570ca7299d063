# With deploy/dra.yaml: two pods share one device by naming the same claim.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-fuse
spec:
  devices:
    requests:
      - name: fuse
        exactly:
          deviceClassName: fuse.devic.es
---
apiVersion: v1
kind: Pod
metadata:
  name: first-sharer
spec:
  restartPolicy: Never
  resourceClaims:
    - name: fuse
      resourceClaimName: shared-fuse
  containers:
    - name: main
      image: busybox
      command: [ls, -l, /dev/fuse]
      resources:
        claims:
          - name: fuse
---
apiVersion: v1
kind: Pod
metadata:
  name: second-sharer
spec:
  restartPolicy: Never
  resourceClaims:
    - name: fuse
      resourceClaimName: shared-fuse
  containers:
    - name: main
      image: busybox
      command: [ls, -l, /dev/fuse]
      resources:
        claims:
          - name: fuse
