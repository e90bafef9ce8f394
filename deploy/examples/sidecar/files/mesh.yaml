# One workload stands for all the pods of a Deployment. SERVER_IP is the cluster IP of the Service.
workloads:
  - uid: sidecar/client
    name: client
    namespace: sidecar
    serviceAccount: client
    protocol: HBONE
    workloadIps: []
    services: {}
  - uid: sidecar/server
    name: server
    namespace: sidecar
    serviceAccount: server
    protocol: HBONE
    workloadIps: []
    hostname: server-pods.sidecar.svc.cluster.local.
    services:
      sidecar/server.sidecar.svc.cluster.local: {80: 8080}
services:
  - name: server
    namespace: sidecar
    hostname: server.sidecar.svc.cluster.local
    vips: [/SERVER_IP]
    ports: {80: 8080}
