# ztunnel's local YAML. The application's pod is the whole mesh.
workloads:
  - uid: cluster1//v1/Pod/shop/web
    name: web
    namespace: shop
    serviceAccount: web
    workloadIps: [192.0.2.1]
    protocol: HBONE
    services: {}
