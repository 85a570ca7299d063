api: dra
domain: example.ai
driver:
  target: /foo.py
  resources:
    - name: foo
image:
  repository: localhost/foo-driver
  tag: "1"
