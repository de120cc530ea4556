apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kafka.yaml # an example; put your own brokers' StatefulSet in its place
  - proxy.yaml
  - maintain.yaml

patches:
  - path: sidecar.yaml

images:
  - name: frostline
    newName: registry.example.com/frostline
    newTag: 0.2.0

configMapGenerator:
  - name: frostline-store
    literals:
      - STORE=s3://my-bucket/kafka
      - AWS_REGION=eu-west-1
  # One for each role, so that a change to the proxy's does not restart the brokers.
  - name: frostline-offload
    files: [offload.toml]
  - name: frostline-serve
    files: [serve.toml]
  - name: frostline-maintain
    files: [maintain.toml]
