apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kafka.yaml # an example; put your own brokers' StatefulSet in its place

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
  - name: frostline-offload
    files: [offload.toml]
