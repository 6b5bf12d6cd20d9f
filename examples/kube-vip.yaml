# kube-vip in ARP mode, in front of a kubeadm control plane. Put in your image, your VIP, and each node's
# interface. If kube-vip runs already, use `kubectl staticpod adopt kube-vip` instead.
apiVersion: staticpod.dev/v1alpha1
kind: StaticPodSet
metadata:
  name: kube-vip
spec:
  nodeSelector:
    matchLabels: {node-role.kubernetes.io/control-plane: ""}
  variables:
  - name: NODE_NAME
    fromNode: {field: Name}
  - name: INTERFACE
    byNode: {node-2: ens192}
    default: eth0
  template:
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      # kube-vip elects its leader through the node's own API server, and not through the VIP.
      hostAliases:
      - {ip: 127.0.0.1, hostnames: [kubernetes]}
      containers:
      - name: kube-vip
        image: example.com/kube-vip:1
        args: [manager]
        env:
        - {name: address, value: 192.0.2.100}
        - {name: port, value: "6443"}
        - {name: vip_interface, value: $(INTERFACE)}
        - {name: vip_nodename, value: $(NODE_NAME)}
        - {name: vip_arp, value: "true"}
        - {name: vip_leaderelection, value: "true"}
        - {name: cp_enable, value: "true"}
        - {name: cp_namespace, value: kube-system}
        securityContext:
          capabilities: {add: [NET_ADMIN, NET_RAW], drop: [ALL]}
        volumeMounts:
        - {name: kubeconfig, mountPath: /etc/kubernetes/admin.conf, readOnly: true}
      volumes:
      - name: kubeconfig
        hostPath: {path: /etc/kubernetes/admin.conf, type: File}
