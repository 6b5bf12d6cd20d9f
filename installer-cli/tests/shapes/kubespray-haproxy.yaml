---
# As kubespray's templates leave a worker's API proxy: the same on every node.
apiVersion: v1
kind: Pod
metadata:
  name: haproxy
  namespace: kube-system
  annotations:
    haproxy-cfg-checksum: "0123456789"
spec:
  hostNetwork: true
  nodeSelector:
    kubernetes.io/os: linux
  priorityClassName: system-node-critical
  containers:
  - name: haproxy
    image: example.com/haproxy:2
    imagePullPolicy: IfNotPresent
    resources:
      requests: {cpu: 25m, memory: 32M}
    readinessProbe:
      httpGet: {path: /healthz, port: 8081}
    volumeMounts:
    - {mountPath: /usr/local/etc/haproxy/, name: etc-haproxy, readOnly: true}
  volumes:
  - name: etc-haproxy
    hostPath: {path: /etc/haproxy}
