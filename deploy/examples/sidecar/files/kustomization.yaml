namespace: sidecar
resources: [../base, pods.yaml]
configMapGenerator:
  - name: policies
    files: [policy.yaml]
    options: {disableNameSuffixHash: true} # an edit is reloaded, and restarts no pod
patches:
  - path: sidecar.yaml
    target: {kind: Deployment}
# Each Deployment mounts the Secret of its own name.
replacements:
  - source: {kind: Deployment, name: client}
    targets:
      - select: {kind: Deployment, name: client}
        fieldPaths: ["spec.template.spec.volumes.[name=certificates].secret.secretName"]
  - source: {kind: Deployment, name: server}
    targets:
      - select: {kind: Deployment, name: server}
        fieldPaths: ["spec.template.spec.volumes.[name=certificates].secret.secretName"]
