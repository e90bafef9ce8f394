# The fields that meshbench reads, as a running kindnet has them.
kind: DaemonSet
metadata: {name: kindnet, namespace: kube-system, labels: {k8s-app: kindnet}}
spec:
  template:
    spec:
      containers:
        - name: kindnet-cni
          command: [/bin/kindnetd, --ipsec-overlay=false]
