# As kube-vip's generator leaves it, with the first node on kubeadm's other kubeconfig. The VIP is also
# that node's InternalIP here.
apiVersion: v1
kind: Pod
metadata:
  name: kube-vip
  namespace: kube-system
spec:
  containers:
  - name: kube-vip
    image: example.com/kube-vip:1
    args: [manager]
    env:
    - {name: vip_arp, value: "true"}
    - {name: vip_interface, value: ens19<N>}
    - {name: vip_nodename, value: node-<N>}
    - {name: address, value: 10.0.0.10}
    - name: bgp_peerpass
    volumeMounts:
    - {mountPath: /etc/kubernetes/admin.conf, name: kubeconfig}
  hostNetwork: true
  volumes:
  - name: kubeconfig
    hostPath:
      path: /etc/kubernetes/super-admin.conf # only 0
      path: /etc/kubernetes/admin.conf # only 1 2
status: {}
