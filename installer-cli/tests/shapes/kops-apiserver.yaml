# As kops leaves an API server: behind a log wrapper, with a sidecar.
apiVersion: v1
kind: Pod
metadata:
  annotations:
    kubectl.kubernetes.io/default-container: kube-apiserver
  creationTimestamp: null
  name: kube-apiserver
  namespace: kube-system
spec:
  containers:
  - name: kube-apiserver
    image: example.com/kube-apiserver:1.34
    command: [/go-runner]
    args:
    - --log-file=/var/log/kube-apiserver.log
    - /usr/local/bin/kube-apiserver
    - --advertise-address=10.0.0.1<N>
    - --etcd-servers-overrides=/events#https://127.0.0.1:4002
    ports:
    - {containerPort: 443, hostPort: 443, name: https}
  - name: healthcheck
    image: example.com/healthcheck:1
    resources: {}
  hostNetwork: true
  priorityClassName: system-cluster-critical
  tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
status: {}
