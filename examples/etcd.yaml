# A three-member etcd, formed from nothing. Put in your image, and your nodes' names and addresses.
# It has no TLS: add certificates as a secret volume before you use it on a shared network.
apiVersion: staticpod.dev/v1alpha1
kind: StaticPodSet
metadata:
  name: etcd
spec:
  nodeSelector:
    matchLabels: {node-role.kubernetes.io/control-plane: ""}
  # A dead node still shows Ready for a while, so ask the other members before stopping one.
  peerPort: 2380
  minReadySeconds: 5
  variables:
  - name: NODE_NAME
    fromNode: {field: Name}
  - name: NODE_IP
    fromNode: {field: InternalIP}
  template:
    spec:
      hostNetwork: true
      containers:
      - name: etcd
        image: example.com/etcd:3
        command:
        - etcd
        - --name=$(NODE_NAME)
        - --data-dir=/data
        - --listen-client-urls=http://$(NODE_IP):2379
        - --advertise-client-urls=http://$(NODE_IP):2379
        - --listen-peer-urls=http://$(NODE_IP):2380
        - --initial-advertise-peer-urls=http://$(NODE_IP):2380
        - --initial-cluster=node-0=http://192.0.2.10:2380,node-1=http://192.0.2.11:2380,node-2=http://192.0.2.12:2380
        # Once it has formed, change this to "existing", so that an empty node cannot found another.
        - --initial-cluster-state=new
        readinessProbe:
          httpGet: {path: /health, port: 2379}
          periodSeconds: 1
          timeoutSeconds: 5
        volumeMounts:
        - {name: data, mountPath: /data}
      volumes:
      - name: data
        hostPath: {path: /var/lib/example-etcd, type: DirectoryOrCreate}
