# A node-local TCP proxy in front of the members of etcd.yaml. Its configuration is a ConfigMap:
# edit that, and the change rolls out a tenth of the nodes at a time.
apiVersion: v1
kind: ConfigMap
metadata:
  name: node-proxy-config
data:
  endpoints: 192.0.2.10:2379,192.0.2.11:2379,192.0.2.12:2379
---
apiVersion: staticpod.dev/v1alpha1
kind: StaticPodSet
metadata:
  name: node-proxy
spec:
  nodeSelector: {}
  maxUnavailable: 10%
  deletionPolicy: Remove
  template:
    spec:
      hostNetwork: true
      containers:
      - name: proxy
        # Any image with a shell and etcd, whose gateway is a plain TCP proxy.
        image: example.com/etcd:3
        command: [sh, -c, 'exec etcd gateway start --listen-addr=127.0.0.1:23790 --endpoints="`cat /config/endpoints`"']
        readinessProbe:
          tcpSocket: {host: 127.0.0.1, port: 23790}
          periodSeconds: 1
        volumeMounts:
        - {name: config, mountPath: /config}
      volumes:
      - name: config
        configMap: {name: node-proxy-config}
