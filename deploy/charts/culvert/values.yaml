# Required: the whole reference, like registry.example/mesh/culvert:0.2.0. `cargo xtask images` builds it.
image: ""
imagePullPolicy: IfNotPresent
# Names of Secrets in the release's namespace.
imagePullSecrets: []

# gke adds the quota that `system-node-critical` needs there. openshift adds the right to the `privileged` SCC, and `spc_t`.
platform: ""

nodeProxy:
  # Turn it off for a release of the waypoints or the egress gateway alone.
  enabled: true

# Names the DaemonSet and its service account. istiod gives other pods' certificates only to the account in its
# `trustedZtunnelName`, and `istioctl ztunnel-config` looks for a DaemonSet called ztunnel.
name: ztunnel

l7Policy:
  # Enforce HTTP and JWT rules at the node. This lets the proxy list and watch every Pod, Service and Istio security
  # resource in the cluster, and istiod's MeshConfig. Without it, a DENY rule on a path may deny nothing.
  enabled: true

peerCaCrl:
  # Refuse peers that the lists in istiod's ConfigMap `istio-ca-crl` revoke, as under Istio's value of this name.
  enabled: false

# Refuse pods' connections to addresses that no Pod, Service or ServiceEntry declares.
registryOnly: false

# Count requests on every HTTP port, and not only on those that a rule has inspected. Traffic is not changed.
httpMetrics: false
# Log a line for each request, on every HTTP port.
httpAccessLog: false

# These must agree with istiod.
istio:
  namespace: istio-system
  # The namespace whose policies apply to the whole mesh, where no MeshConfig is read. Empty means the one above.
  rootNamespace: ""
  # The ConfigMap that istiod's SHARED_MESH_CONFIG names, if any.
  sharedMeshConfig: ""
  revision: ""
  # HOST:PORT. Empty means istiod, by the two settings above.
  xdsAddress: ""
  caAddress: ""
  # The ConfigMap, in the release's namespace, whose root-cert.pem verifies istiod.
  rootConfigMap: istio-ca-root-cert
  clusterName: Kubernetes
  clusterDomain: cluster.local
  network: ""

log:
  # A level and SCOPE=LEVEL pairs. `info,access=error` keeps only the access log's failures.
  level: info
  # plain or json
  format: plain

# A memory limit would let the kernel cut every connection on the node, and a CPU limit would delay them all.
resources:
  requests:
    cpu: 200m
    memory: 128Mi

# Open connections may continue for 5 s less than this when a proxy is replaced.
terminationGracePeriodSeconds: 30

# The new proxy must be ready before the old one stops.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0

# Further variables, by name: see docs/configuration.md.
env: {}
# For a private root that JWT keys are fetched under, say.
volumes: []
volumeMounts: []

podLabels: {}
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "15020"
podMonitor:
  # For the Prometheus Operator, which ignores those annotations.
  enabled: false
  labels: {}

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# Every node that runs a pod of the mesh needs the proxy, whatever its taints.
tolerations:
  - operator: Exists
# Under SELinux, `type: spc_t` lets the proxy open the CNI agent's socket.
seLinuxOptions: {}

waypoint:
  # Have istiod run Culvert, in place of Envoy, as every waypoint that it deploys. A small controller then lets each one
  # read the policies, routes and Services of the namespaces that it serves, and of istiod's. They take the values of the image, `istio`, `log`,
  # `httpAccessLog` and `peerCaCrl`.
  enabled: false
  # Further variables for the waypoints, by name.
  env: {}

# A waypoint for ServiceEntries. It needs the Gateway API's CRDs, and has the rights that `l7Policy` describes. Of the
# values above, it takes those of the image, `istio`, `log`, `podAnnotations` and the grace period.
egressGateway:
  enabled: false
  # Names the Gateway, its Deployment, its Service and its service account.
  name: egress
  # Whose ServiceEntries may use it: `from` is Same, All, or Selector with a `selector`. They choose where it connects.
  namespaces:
    from: Same
  # The loopback or metadata addresses that a ServiceEntry may send it to, each as "IP:port".
  allowedAddresses: []
  replicas: 2
  resources:
    requests:
      cpu: 100m
      memory: 64Mi
  env: {}
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations: []
