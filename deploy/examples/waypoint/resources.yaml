apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: cart, namespace: shop}
spec:
  parentRefs: [{group: "", kind: Service, name: cart, port: 80}]
  rules:
    - backendRefs: [{name: cart-v1, port: 80, weight: 90}, {name: cart-v2, port: 80, weight: 10}]
      timeouts: {request: 5s}
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: web-reads-carts, namespace: shop}
spec:
  targetRefs:
    - {group: "", kind: Service, name: cart}
  rules:
    - from: [{source: {principals: [cluster.local/ns/shop/sa/web]}}]
      to: [{operation: {methods: [GET]}}]
