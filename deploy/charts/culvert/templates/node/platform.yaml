{{- if .Values.nodeProxy.enabled }}
{{- if eq (toString .Values.platform) "gke" }}
# Outside kube-system, GKE admits a pod of a system priority class only under a quota for that class.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "culvert.metadata" (list $ .Values.name) | nindent 2 }}
spec:
  hard: {pods: "5000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- else if eq (toString .Values.platform) "openshift" }}
{{- $role := printf "%s-scc" .Values.name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "culvert.metadata" (list $ $role) | nindent 2 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "culvert.metadata" (list $ $role) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote .Values.name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
{{- end }}
