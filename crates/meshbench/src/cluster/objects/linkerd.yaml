# The fields that meshbench reads, as a running Linkerd 2.20 has them.
kind: MutatingWebhookConfiguration
metadata: {name: linkerd-proxy-injector-webhook-config}
webhooks:
  - name: linkerd-proxy-injector.linkerd.io
---
kind: Pod
metadata: {name: server, namespace: x, labels: {app: server}}
spec:
  nodeName: a
  initContainers: [{name: linkerd-init}, {name: linkerd-proxy, restartPolicy: Always}]
  containers: [{name: app}]
