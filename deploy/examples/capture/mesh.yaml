# ztunnel's local YAML: two pods, and a service in front of the second.
workloads:
  - uid: cluster1//v1/Pod/default/client
    name: client
    namespace: default
    serviceAccount: client
    node: client
    trustDomain: cluster.local
    workloadIps: [192.0.2.1]
    protocol: HBONE
    services: {}
  - uid: cluster1//v1/Pod/default/server
    name: server
    namespace: default
    serviceAccount: server
    node: server
    trustDomain: cluster.local
    workloadIps: [192.0.2.2]
    protocol: HBONE
    authorizationPolicies: [default/allow-client]
    services:
      default/server.default.svc.cluster.local:
        80: 8080
services:
  - name: server
    namespace: default
    hostname: server.default.svc.cluster.local
    vips: [/192.0.2.100]
    ports:
      80: 8080
policies:
  - name: allow-client
    namespace: default
    scope: WorkloadSelector
    action: Allow
    dryRun: false
    rules:
      - - - principals:
              - !Exact cluster.local/ns/default/sa/client
