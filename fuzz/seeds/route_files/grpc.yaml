apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {name: web}
spec:
  parentRefs: [{kind: Service, name: web}]
  rules:
    - matches: [{method: {type: RegularExpression, service: "shop\\..*", method: Add}}]
      backendRefs:
        - {name: web, port: 80, filters: [{type: RequestHeaderModifier, requestHeaderModifier: {add: [{name: a, value: "b"}]}}]}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: web}
spec: {host: web, trafficPolicy: {outlierDetection: {interval: 0.5s, consecutive5xxErrors: 2}}}
