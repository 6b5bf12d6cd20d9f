# As RKE2 leaves etcd: a fixed UID, JSON in an annotation, and the flags in a file.
apiVersion: v1
kind: Pod
metadata:
  annotations:
    etcd.k3s.io/initial: '{"initial-advertise-peer-urls":"https://10.0.0.1<N>:2380","name":"node-<N>-5e1f"}'
  name: etcd
  namespace: kube-system
  uid: 6f1c<N>aa
spec:
  containers:
  - name: etcd
    image: example.com/hardened-etcd:3.5
    command: [etcd]
    args: [--config-file=/var/lib/rancher/rke2/server/db/etcd/config]
    env:
    - {name: FILE_HASH, value: c0ffee<N>}
    - {name: NO_PROXY, value: ".svc,10.42.0.0/16"}
  hostNetwork: true
  priorityClassName: system-cluster-critical
