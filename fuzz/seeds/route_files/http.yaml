apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: web}
spec:
  parentRefs: [{kind: Service, name: web, port: 80}]
  rules:
    - matches: [{path: {value: /v1}, headers: [{name: version, type: RegularExpression, value: t.*}]}]
      filters:
        - {type: URLRewrite, urlRewrite: {hostname: inner, path: {type: ReplacePrefixMatch, replacePrefixMatch: /v2}}}
        - {type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: content-lengt, value: "a\tb"}], remove: [hos]}}
      backendRefs: [{name: web, port: 80, weight: 9}]
      timeouts: {request: 1s}
      retry: {attempts: 2, codes: [503], backoff: 10ms}
    - filters: [{type: RequestRedirect, requestRedirect: {scheme: https, hostname: "a.b", path: {type: ReplaceFullPath, replaceFullPath: "/c"}}}]
