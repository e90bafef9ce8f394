# Each workload's service account is its name, so an expected identity shows who was chosen.
workloads:
  - {name: web, serviceAccount: web, namespace: shop, protocol: HBONE, workloadIps: [10.0.0.1, "fd00::1"], node: n1,
     locality: {region: eu, zone: a}, services: {shop/web.shop: {80: 8080}, shop/alias.shop: {81: 8080}, shop/self.shop: {}}}
  - {name: api, serviceAccount: api, namespace: shop, protocol: HBONE, workloadIps: [10.0.0.2, "fd00::2"],
     services: {shop/api.shop: {"81": 9091}, shop/v6.shop: {}, shop/db.shop.svc.cluster.local: {}, other/shared: {}, other/hidden: {},
                shop/mixed.shop: {}, bank/bank.bank.svc.cluster.local: {}}}
  - {name: legacy, namespace: shop, workloadIps: [10.0.0.3],
     services: {shop/shared: {}, shop/range.shop: {}, shop/mixed.shop: {}, other/narrow: {}, other/wide: {}, other/chosen: {}, other/claim: {}}}
  - {name: sick, serviceAccount: sick, namespace: shop, protocol: HBONE, workloadIps: [10.0.0.4], status: Unhealthy,
     services: {shop/api.shop: {}, shop/down.shop: {}, shop/any.shop: {}}}
  - {name: host, namespace: shop, protocol: HBONE, workloadIps: [10.0.0.5], networkMode: HostNetwork}
  - {name: entry, namespace: shop, workloadIps: [10.0.0.2], services: {shop/entry.shop: {}}}
  - {name: pointer, namespace: shop, workloadIps: [10.1.0.13], services: {shop/pointer.shop: {}, shop/old.shop.svc.cluster.local: {}, other/db.eu.svc.test: {}}}
  - {name: first, namespace: shop, workloadIps: [10.0.3.1], networkMode: HostNetwork, services: {shop/bare.shop.svc.cluster.local: {}}}
  - {name: second, namespace: shop, workloadIps: [10.0.3.2], networkMode: HostNetwork, services: {shop/lone.shop.svc.cluster.local: {}}}
  - {name: third, namespace: shop, workloadIps: [10.0.3.3], networkMode: HostNetwork, services: {shop/held.shop.svc.cluster.local: {}}}
  - {name: holder, serviceAccount: holder, namespace: shop, protocol: HBONE, workloadIps: [10.0.3.3]}
  - {name: squatter, namespace: other, protocol: HBONE, workloadIps: [10.0.3.2, 10.0.3.3], services: {other/a.b.svc.x: {}}}
  - {name: vm, serviceAccount: vm, namespace: shop, protocol: HBONE, workloadIps: [10.0.0.6]}
  - {name: pod, serviceAccount: pod, uid: c//Pod/shop/pod, namespace: shop, protocol: HBONE, workloadIps: [10.0.0.6]}
  - {name: named, namespace: shop, workloadIps: [], hostname: localhost, services: {shop/dns.shop: {}}}
  - {name: abroad, namespace: shop, protocol: HBONE, workloadIps: [10.9.0.1], network: far, locality: {region: eu},
     services: {shop/far.shop: {}, shop/spread.shop: {}}}

  - {name: waypoint, serviceAccount: waypoint, namespace: shop, workloadIps: [10.0.1.1], services: {shop/waypoint.shop: {}}}
  - {name: guarded, serviceAccount: guarded, namespace: shop, protocol: HBONE, workloadIps: [10.0.1.2],
     waypoint: {destination: /10.0.1.1, hboneMtlsPort: 15008}, services: {shop/direct.shop: {}}}
  - {name: listed, uid: c/networking.istio.io/ServiceEntry/other/listed/192.0.2.51, namespace: other, workloadIps: [192.0.2.51],
     waypoint: {destination: /10.0.1.1, hboneMtlsPort: 15008}, services: {other/listed: {80: 81}}}
  - {name: lost, namespace: shop, protocol: HBONE, workloadIps: [10.0.1.3], waypoint: {destination: shop/gone, hboneMtlsPort: 15008}}
  - {name: ward, serviceAccount: ward, namespace: shop, protocol: HBONE, workloadIps: [10.0.1.4],
     waypoint: {destination: shop/self.shop, hboneMtlsPort: 15008}}

  - {name: near, serviceAccount: near, namespace: shop, protocol: HBONE, workloadIps: [10.0.2.1], locality: {region: eu, zone: b},
     services: {shop/failover.shop: {}, shop/strict.shop: {}, shop/weighted.shop: {}}}
  - {name: distant, serviceAccount: distant, namespace: shop, protocol: HBONE, workloadIps: [10.0.2.2], locality: {region: us, zone: a},
     capacity: 3, services: {shop/spread.shop: {}, shop/failover.shop: {}, shop/weighted.shop: {}}}
services:
  - {name: web, namespace: shop, hostname: web.shop, vips: [/10.1.0.1], ports: {80: 0, 82: 8082, 83: 0, 84: 15001}}
  - {name: alias, namespace: shop, hostname: alias.shop, vips: [], ports: {81: 0}}
  - {name: self, namespace: shop, hostname: self.shop, vips: [], ports: {15008: 15008}}
  - {name: api, namespace: shop, hostname: api.shop, vips: [/10.1.0.2, "/fd01::2"], ports: {80: 8080, 81: 8081, 82: 0},
     subjectAltNames: [spiffe://cluster.local/ns/shop/sa/canary, api.example]}
  - {name: v6, namespace: shop, hostname: v6.shop, vips: [/10.1.0.3], ports: {80: 80}, ipFamilies: IPv6}
  - {name: down, namespace: shop, hostname: down.shop, vips: [/10.1.0.4], ports: {80: 80}}
  - {name: any, namespace: shop, hostname: any.shop, vips: [/10.1.0.5], ports: {80: 80},
     loadBalancer: {routingPreferences: [], mode: Standard, healthPolicy: AllowAll}}
  - {name: entry, namespace: shop, hostname: entry.shop, vips: [/10.1.0.6], ports: {80: 80}}
  - {name: pass, namespace: shop, hostname: pass.shop, vips: [/10.1.0.7, /10.0.2.1], ports: {80: 80}, loadBalancer: {mode: Passthrough}}
  - {name: shared, namespace: other, hostname: shared, vips: [/10.1.0.8], ports: {80: 80}, canonical: true}
  - {name: shared, namespace: shop, hostname: shared, vips: [/10.1.0.8], ports: {80: 80}}
  - {name: hidden, namespace: other, hostname: hidden, vips: [/10.1.0.9], ports: {80: 80}, visibility: Namespace}
  - {name: dns, namespace: shop, hostname: dns.shop, vips: [/10.1.0.10], ports: {80: 8080}}
  - {name: far, namespace: shop, hostname: far.shop, vips: [/10.1.0.11], ports: {80: 80}}
  - {name: pointer, namespace: shop, hostname: pointer.shop, vips: [/10.1.0.12], ports: {80: 81}}
  - {name: db, namespace: shop, hostname: db.shop.svc.cluster.local, vips: [/10.1.0.13], ports: {81: 82}}
  - {name: bare, namespace: shop, hostname: bare.shop.svc.cluster.local, vips: [/10.1.0.14], ports: {80: 80}}
  - {name: lone, namespace: shop, hostname: lone.shop.svc.cluster.local, vips: [/10.1.0.15], ports: {80: 80}}
  - {name: held, namespace: shop, hostname: held.shop.svc.cluster.local, vips: [/10.1.0.16], ports: {80: 80}}
  - {name: old, namespace: shop, hostname: old.shop.svc.cluster.local, vips: [/10.1.0.17], ports: {80: 81}}
  - {name: eu, namespace: other, hostname: db.eu.svc.test, vips: [/10.1.0.18], ports: {80: 81}}
  - {name: squatter, namespace: other, hostname: a.b.svc.x, vips: [/10.0.3.1], ports: {80: 80}}

  - {name: range, namespace: shop, hostname: range.shop, vips: [], cidrVips: [/10.2.0.0/16, "/fd02::/64"], ports: {80: 80}}
  - {name: wide, namespace: other, hostname: wide, vips: [], cidrVips: [/10.2.0.0/16], ports: {81: 81, 82: 82}}
  - {name: narrow, namespace: other, hostname: narrow, vips: [], cidrVips: [/10.2.3.9/24], ports: {80: 80, 81: 81}}
  - {name: chosen, namespace: other, hostname: chosen, vips: [], cidrVips: [/10.2.0.0/16], ports: {82: 82}, canonical: true}
  - {name: out, namespace: other, hostname: out, vips: [], cidrVips: [/10.3.0.0/16], ports: {443: 443},
     loadBalancer: {mode: Passthrough}, waypoint: {destination: /10.0.1.1, hboneMtlsPort: 15008}}
  - {name: private, namespace: other, hostname: private, vips: [], cidrVips: [/10.4.0.0/16], ports: {80: 80}, visibility: Namespace}
  - {name: yonder, namespace: shop, hostname: yonder, vips: [], cidrVips: [far/10.5.0.0/16], ports: {80: 80}}
  - {name: all, namespace: other, hostname: all, vips: [], cidrVips: [/0.0.0.0/0], ports: {5432: 5432}, loadBalancer: {mode: Passthrough}}
  - {name: claim, namespace: other, hostname: claim, vips: [/192.0.2.50, /240.240.0.1, /10.0.0.6, /10.1.3.4], ports: {81: 81}, canonical: true}
  - {name: bank, namespace: bank, hostname: bank.bank.svc.cluster.local, vips: [/10.1.3.4], ports: {81: 81}, canonical: true}

  - {name: spread, namespace: shop, hostname: spread.shop, vips: [/10.1.3.1], ports: {80: 80, 15008: 15008},
     loadBalancer: {mode: Failover, routingPreferences: [Region]}}
  - {name: mixed, namespace: shop, hostname: mixed.shop, vips: [/10.1.3.2], ports: {80: 80}, ipFamilies: IPv6}
  - {name: behind, namespace: shop, hostname: behind.shop, vips: [/10.1.3.3], ports: {80: 80},
     waypoint: {destination: shop/spread.shop, hboneMtlsPort: 15008}}

  - {name: waypoint, namespace: shop, hostname: waypoint.shop, vips: [/10.1.1.1], ports: {15008: 15009}}
  - {name: fronted, namespace: shop, hostname: fronted.shop, vips: [/10.1.1.2], ports: {80: 80},
     waypoint: {destination: shop/waypoint.shop, hboneMtlsPort: 15008}}
  - {name: direct, namespace: shop, hostname: direct.shop, vips: [/10.1.1.3], ports: {80: 80}}
  - {name: split, namespace: shop, hostname: split.shop, vips: [/10.1.1.4], ports: {80: 80},
     weightedWaypoints: [{destination: {destination: /10.0.1.1, hboneMtlsPort: 15008}, weight: 3},
                         {destination: {destination: /10.0.2.1, hboneMtlsPort: 15008}, weight: 1},
                         {destination: {destination: far/10.9.0.1, hboneMtlsPort: 15008}, weight: 9}]}
  - {name: unweighted, namespace: shop, hostname: unweighted.shop, vips: [/10.1.1.5], ports: {80: 80},
     waypoint: {destination: /10.0.1.1, hboneMtlsPort: 15008},
     weightedWaypoints: [{destination: {destination: /10.0.2.1, hboneMtlsPort: 15008}, weight: 0}]}

  - {name: failover, namespace: shop, hostname: failover.shop, vips: [/10.1.2.1], ports: {80: 80},
     loadBalancer: {mode: Failover, routingPreferences: [Network, Region, Zone]}}
  - {name: strict, namespace: shop, hostname: strict.shop, vips: [/10.1.2.2], ports: {80: 80},
     loadBalancer: {mode: Strict, routingPreferences: [Region, Zone]}}
  - {name: weighted, namespace: shop, hostname: weighted.shop, vips: [/10.1.2.3], ports: {80: 80}}
