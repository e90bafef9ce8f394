# A name for the server's ready pods, whose addresses no file can know.
apiVersion: v1
kind: Service
metadata: {name: server-pods}
spec:
  clusterIP: None
  selector: {app: server}
