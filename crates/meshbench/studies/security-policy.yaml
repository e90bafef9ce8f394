# After Istio's "Large Scale Security Policy Performance Tests".
version: 1
name: security-policy
title: What large security policies cost
introduction: >-
  Each case gives the server's proxy 10, 100 and 1,000 entries. Under DENY the load matches none of
  them, and under ALLOW only the last. Envoy parses HTTP in every case, and Culvert where the policy
  needs it. ztunnel cannot enforce paths or JWTs.
place: namespaces
rounds: 3
duration: 500ms
full: {rounds: 3, duration: 4m}

variants:
  - {id: none, label: No proxy, plane: none}
  - {id: culvert, label: Culvert, plane: culvert}
  - {id: envoy, label: Envoy, plane: envoy-http}
  - {id: ztunnel, label: ztunnel, plane: ztunnel}
  - {id: culvert-plaintext, label: "Culvert, plaintext", plane: culvert, mtls: false}
  - {id: envoy-plaintext, label: "Envoy, plaintext", plane: envoy-http, mtls: false}
  - {id: ztunnel-plaintext, label: "ztunnel, plaintext", plane: ztunnel, mtls: false}

loads:
  - {id: light, rate: 100, connections: 8}
  - {id: medium, rate: 500, connections: 32}
  - {id: heavy, rate: 1000, connections: 64}
  - {id: flat-out, connections: 64}

measures:
  - id: mtls
    title: STRICT mTLS against plaintext
    policy: {rule: sourceIp, entries: 1}
    loads: &loads [light, medium, heavy, flat-out]
    figures: &figures [p50, p99, serverProxyCpuPerRequest, residentMemory]
    compare:
      - {figure: p50, variants: [culvert], against: culvert-plaintext}
      - {figure: p50, variants: [envoy], against: envoy-plaintext}
      - {figure: p50, variants: [ztunnel], against: ztunnel-plaintext}
  - id: principals
    title: Principals in one rule
    variants: [culvert, envoy, ztunnel]
    policy: {rule: principal, shape: values, action: deny, entries: [10, 100, 1000]}
    loads: *loads
    figures: *figures
    compare: &growth
      - {figure: serverProxyCpuPerRequest, headline: true}
  - id: request-principals
    title: Request principals in one rule
    variants: [culvert, envoy]
    policy: {rule: requestPrincipal, shape: values, entries: [10, 100, 1000]}
    loads: *loads
    figures: *figures
    compare: *growth
  - id: paths
    title: Paths in one rule
    variants: [culvert, envoy]
    policy: {rule: path, shape: values, action: deny, entries: [10, 100, 1000]}
    loads: *loads
    figures: *figures
    compare: *growth
  - id: source-ips
    title: Source IPs in one rule
    variants: [culvert, envoy, ztunnel]
    policy: {rule: sourceIp, shape: values, action: deny, entries: [10, 100, 1000]}
    loads: *loads
    figures: *figures
    compare: *growth
  - id: path-policies
    title: Policies of one path
    variants: [culvert, envoy]
    policy: {rule: path, shape: policies, action: deny, entries: [10, 100, 1000]}
    loads: *loads
    figures: *figures
    compare: *growth
  - id: source-ip-policies
    title: Policies of one source IP
    variants: [culvert, envoy, ztunnel]
    policy: {rule: sourceIp, shape: policies, action: deny, entries: [10, 100, 1000]}
    loads: *loads
    figures: *figures
    compare: *growth
  - id: issuers
    title: JWT issuers
    variants: [culvert, envoy]
    policy: {rule: jwtIssuer, entries: [10, 100, 1000]}
    loads: *loads
    figures: *figures
    compare: *growth
