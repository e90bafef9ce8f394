namespace: sidecar
resources: [../base, policy.yaml]
patches:
  - path: sidecar.yaml
    target: {kind: Deployment}
