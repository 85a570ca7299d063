# With deploy/dra.yaml: each pod gets a claim of its own, which ends with it.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fuse
spec:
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
  name: fuse-by-template
spec:
  restartPolicy: Never
  resourceClaims:
    - name: fuse
      resourceClaimTemplateName: fuse
  containers:
    - name: main
      image: busybox
      command: [ls, -l, /dev/fuse]
      resources:
        claims:
          - name: fuse
