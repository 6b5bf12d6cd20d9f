# As Cluster API leaves an API server on a machine whose second interface is not the node's InternalIP.
apiVersion: v1
kind: Pod
metadata:
  annotations:
    kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint: 172.16.4.2<N>:6443
  name: kube-apiserver
  namespace: kube-system
spec:
  containers:
  - name: kube-apiserver
    image: example.com/kube-apiserver:1.34
    command:
    - kube-apiserver
    - --advertise-address=172.16.4.2<N>
    - --cloud-provider=external
    livenessProbe:
      httpGet: &probe {host: 172.16.4.2<N>, path: /livez, port: 6443, scheme: HTTPS}
    startupProbe:
      httpGet: *probe
  hostNetwork: true
