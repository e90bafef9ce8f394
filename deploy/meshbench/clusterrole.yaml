# The rights that meshbench needs. Bind them to its user:
#   kubectl create clusterrolebinding meshbench --clusterrole meshbench --user NAME
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: meshbench}
rules:
  # For `meshbench load` and for studies. Secrets are only for --pull-secret.
  - {apiGroups: [""], resources: [namespaces], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list]}
  - {apiGroups: [""], resources: [pods/exec, serviceaccounts, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create]}
  # For studies. Without pods/proxy, a node proxy is named by its image.
  - {apiGroups: [""], resources: [pods/attach], verbs: [create]}
  - {apiGroups: [""], resources: [nodes, configmaps], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/proxy, pods/proxy], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list]}
  # For studies of an installed mesh.
  - {apiGroups: [""], resources: [services], verbs: [create, list]}
  - apiGroups: [security.istio.io]
    resources: [authorizationpolicies, peerauthentications, requestauthentications]
    verbs: [create]
