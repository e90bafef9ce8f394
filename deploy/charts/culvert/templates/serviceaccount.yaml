apiVersion: v1
kind: ServiceAccount
metadata: {{- include "culvert.metadata" . | nindent 2 }}
