# A virtual IP that stays up while its nodes restart. Put in your image, your VIP, and each node's priority
# and interface. Changing one node's value restarts that node alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: keepalived-config
data:
  keepalived.conf: |
    vrrp_instance vip {
      interface $(INTERFACE)
      virtual_router_id 51
      priority $(PRIORITY)
      advert_int 1
      virtual_ipaddress {
        192.0.2.100/24
      }
    }
---
apiVersion: staticpod.dev/v1alpha1
kind: StaticPodSet
metadata:
  name: keepalived
spec:
  nodeSelector:
    matchLabels: {node-role.kubernetes.io/control-plane: ""}
  variables:
  - name: PRIORITY
    byNode: {node-0: "150", node-1: "140"}
    default: "100"
  - name: INTERFACE
    fromNode: {label: example.com/vip-interface}
    default: eth0
  renderedVolumes: [config]
  # Time for a restarted node to take part in the election again, before the next one stops.
  minReadySeconds: 5
  template:
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      containers:
      - name: keepalived
        image: example.com/keepalived:2
        command: [keepalived, --dont-fork, --log-console, --use-file=/config/keepalived.conf]
        securityContext:
          capabilities: {add: [NET_ADMIN, NET_RAW]}
        volumeMounts:
        - {name: config, mountPath: /config}
        - {name: run, mountPath: /run}
      volumes:
      - name: config
        configMap: {name: keepalived-config}
      - name: run
        emptyDir: {}
