# Workloads, policy and certificates come from istiod.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    metadata:
      labels:
        networking.istio.io/tunnel: http # tells other proxies that this pod takes HBONE
    spec:
      initContainers:
        - name: capture # named only to keep its place
        - name: culvert
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: SERVICE_ACCOUNT
              valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: INSTANCE_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: PROXY_MODE, value: dedicated}
            - {name: PROXY_WORKLOAD_INFO, value: $(POD_NAMESPACE)/$(POD_NAME)/$(SERVICE_ACCOUNT)}
            - {name: XDS_ADDRESS, value: "istiod.istio-system.svc:15012"}
            - {name: CA_ADDRESS, value: "istiod.istio-system.svc:15012"}
            - {name: ISTIO_META_CLUSTER_ID, value: Kubernetes}
          volumeMounts:
            - {name: istiod-root, mountPath: /var/run/secrets/istio, readOnly: true}
            - {name: istiod-token, mountPath: /var/run/secrets/tokens, readOnly: true}
      volumes:
        - name: istiod-root
          configMap: {name: istio-ca-root-cert} # istiod puts it in every namespace
        - name: istiod-token
          projected:
            sources:
              - serviceAccountToken: {path: istio-token, audience: istio-ca, expirationSeconds: 43200}
