# As kubeadm leaves etcd after one init and two joins.
apiVersion: v1
kind: Pod
metadata:
  annotations:
    kubeadm.kubernetes.io/etcd.advertise-client-urls: https://10.0.0.1<N>:2379
  creationTimestamp: null
  labels: {component: etcd, tier: control-plane}
  name: etcd
  namespace: kube-system
spec:
  containers:
  - name: etcd
    image: example.com/etcd:3.6
    command:
    - etcd
    - --advertise-client-urls=https://10.0.0.1<N>:2379
    - --client-cert-auth=true
    - --initial-cluster=node-0=https://10.0.0.10:2380 # only 0
    - --initial-cluster=node-1=https://10.0.0.11:2380,node-0=https://10.0.0.10:2380 # only 1
    - --initial-cluster=node-0=https://10.0.0.10:2380,node-2=https://10.0.0.12:2380,node-1=https://10.0.0.11:2380 # only 2
    - --initial-cluster-state=existing # only 1 2
    - --listen-client-urls=https://127.0.0.1:2379,https://10.0.0.1<N>:2379
    - --listen-peer-urls=https://10.0.0.1<N>:2380
    - --name=node-<N>
  hostNetwork: true
  priorityClassName: system-node-critical
status: {}
