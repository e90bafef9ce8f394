# Two plain Deployments, and the sidecar as a patch on both. ../istiod and ../files tell it where the mesh is.
resources: [application.yaml]
patches:
  - path: sidecar.yaml
    target: {kind: Deployment}
