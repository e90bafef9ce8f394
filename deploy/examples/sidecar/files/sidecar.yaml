# Workloads and policy come from ConfigMaps, and certificates from a Secret.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      initContainers:
        - name: capture # named only to keep its place
        - name: culvert
          args: [proxy, --cert-dir, /certificates, --policies, /policies]
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: SERVICE_ACCOUNT
              valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}
            - name: APP
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}
            - {name: PROXY_MODE, value: dedicated}
            - {name: PROXY_WORKLOAD_INFO, value: $(POD_NAMESPACE)/$(APP)/$(SERVICE_ACCOUNT)}
            - {name: LOCAL_XDS_PATH, value: /mesh/mesh.yaml}
            # Policy selectors see only the labels given here.
            - {name: ISTIO_METAJSON_LABELS, value: '{"app": "$(APP)"}'}
          volumeMounts:
            - {name: certificates, mountPath: /certificates, readOnly: true}
            - {name: mesh, mountPath: /mesh, readOnly: true}
            - {name: policies, mountPath: /policies, readOnly: true}
      volumes:
        - name: certificates
          secret: {secretName: set-by-kustomization}
        - name: mesh
          configMap: {name: mesh}
        - name: policies
          configMap: {name: policies}
