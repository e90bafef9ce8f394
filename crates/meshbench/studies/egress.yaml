# After Istio's "Egress Gateway Performance Investigation".
version: 1
name: egress
title: What controlling egress costs
introduction: >-
  A client reaches a TLS server outside the mesh in five ways: (1) past its sidecar, (2) through it,
  (3) through a gateway in plain TCP, (4) through a gateway over mutual TLS, and (5) the same for a
  wildcard host, for which Envoy needs nginx behind it.
place: namespaces
rounds: 6
duration: 500ms
full: {rounds: 6, duration: 5m}

variants:
  - {id: bypass, label: 1 Bypass, plane: culvert, egress: bypass}
  - {id: culvert-2, label: 2 Culvert sidecar, plane: culvert, egress: sidecar}
  - {id: culvert-3, label: 3 Culvert gateway, plane: culvert, egress: gateway}
  - {id: culvert-4, label: 4 Culvert mTLS, plane: culvert, egress: gatewayMtls}
  - {id: culvert-5, label: 5 Culvert wildcard, plane: culvert, egress: wildcard}
  - {id: envoy-2, label: 2 Envoy sidecar, plane: envoy-tcp, egress: sidecar}
  - {id: envoy-3, label: 3 Envoy gateway, plane: envoy-tcp, egress: gateway}
  - {id: envoy-4, label: 4 Envoy mTLS, plane: envoy-tcp, egress: gatewayMtls}
  - {id: envoy-5, label: 5 Envoy wildcard, plane: envoy-tcp, egress: wildcard}

loads:
  - {id: twenty, kind: tls, connections: 20}
  - {id: rising, kind: tls, connections: [1, 5, 10, 20, 30, 40, 50, 60]}

measures:
  - id: twenty-clients
    title: Twenty clients
    loads: [twenty]
    figures: [requestsPerSecond, proxyCpuPerRequest, mean, p50, p90, p95, p99]
    compare:
      - {figure: requestsPerSecond, variants: [culvert-4, culvert-5], against: culvert-3, must: 0.95, headline: true}
      - {figure: requestsPerSecond, variants: [envoy-4, envoy-5], against: envoy-3, headline: true}
      - {figure: requestsPerSecond, variants: [culvert-2, culvert-3, envoy-2, envoy-3], against: bypass}
      - {figure: requestsPerSecond, variants: [culvert-2], against: envoy-2, must: 1}
      - {figure: requestsPerSecond, variants: [culvert-5], against: envoy-5}
  - id: clients
    title: From 1 to 60 clients
    loads: [rising]
    figures: [requestsPerSecond, proxyCpuPerRequest]
