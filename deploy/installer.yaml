apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: staticpodsets.staticpod.dev
spec:
  group: staticpod.dev
  names:
    kind: StaticPodSet
    plural: staticpodsets
    shortNames:
    - sps
    singular: staticpodset
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.latestAvailableRevision
      name: Revision
      type: integer
    - jsonPath: .status.nodes
      name: Nodes
      type: integer
    - jsonPath: .status.updatedNodes
      name: Updated
      type: integer
    - jsonPath: .status.availableNodes
      name: Ready
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Progressing")].status
      name: Progressing
      type: string
    - jsonPath: .status.conditions[?(@.type=="Degraded")].status
      name: Degraded
      type: string
    - jsonPath: .status.conditions[?(@.type=="Pinned")].status
      name: Pinned
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A static pod, rolled out over nodes in numbered revisions.
        properties:
          spec:
            description: >-
              Runs one static pod on each selected node, and rolls changes out in numbered
              revisions.
            properties:
              backoff:
                default:
                  factor: 1.5
                  initial: 10s
                  max: 10m
                description: "The delay after a failed installer: min(initial × factor^failures, max)."
                properties:
                  factor:
                    default: 1.5
                    description: How much the delay grows with each failure.
                    format: double
                    minimum: 1.0
                    type: number
                  initial:
                    default: 10s
                    description: The delay that the factor multiplies, such as 10s.
                    maxLength: 32
                    type: string
                  max:
                    default: 10m
                    description: The longest delay, up to 10m.
                    maxLength: 32
                    type: string
                type: object
                x-kubernetes-validations:
                - message: needs 0 < initial <= max <= 10m
                  rule: >-
                    duration(self.initial) > duration('0s') && duration(self.initial) <=
                    duration(self.max) && duration(self.max) <= duration('10m')
              canary:
                description: How the first node proves a revision before the others get it.
                nullable: true
                properties:
                  soakSeconds:
                    description: >-
                      How long the first node's pod must stay Ready with no restart. The default is
                      30, or as long as a liveness probe needs to stop the pod if that is longer. 0
                      turns the canary off.
                    format: int32
                    minimum: 0.0
                    nullable: true
                    type: integer
                type: object
              debounceSeconds:
                default: 1
                description: >-
                  How long the template and its inputs must stay unchanged before a revision is
                  created from them. 0 creates one for each change, and also turns off the rate
                  limit for a busy input.
                format: int32
                maximum: 3600.0
                minimum: 0.0
                type: integer
              deletionPolicy:
                default: Orphan
                description: >-
                  What happens on a node when the set is deleted or the node stops matching.
                  Orphan leaves the pod running, and Remove uninstalls it.
                enum:
                - Orphan
                - Remove
                type: string
              forceRedeploymentReason:
                description: Change this to restart the pod on every node.
                maxLength: 1024
                nullable: true
                type: string
              installPolicy:
                default: Always
                description: >-
                  Always puts the pod on every selected node. ReplaceOnly never puts it on a node
                  that has no manifest for it.
                enum:
                - Always
                - ReplaceOnly
                type: string
              manifestName:
                description: >-
                  The file in the manifest directory, for taking over an existing pod. The
                  default is the set's name followed by -pod.yaml. It cannot change.
                maxLength: 200
                nullable: true
                pattern: ^[A-Za-z0-9_][A-Za-z0-9._-]*$
                type: string
              maxUnavailable:
                default: 1
                description: "How many nodes may be unavailable at once: a number, or a percentage, which rounds down to no less than 1."
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be at least 1, or a percentage from 1% to 100%
                  rule: "type(self) == int ? self >= 1 : self.matches('^([1-9][0-9]?|100)%$')"
              minReadySeconds:
                description: >-
                  How long a new pod must stay Ready before its node is done. The default is 0,
                  or 10 if a container has no readiness probe.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              nodeSelector:
                description: The nodes that run the pod, by their labels.
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              onFailure:
                default: Auto
                description: >-
                  What a node does when its new pod crashes again and again, is refused by the
                  kubelet or misses the deadline. Fallback returns to the last good revision, and
                  Halt leaves the pod. Auto falls back, unless an image changed and the pod has a
                  writable hostPath.
                enum:
                - Auto
                - Fallback
                - Halt
                type: string
              paused:
                default: false
                description: Start no further node.
                type: boolean
              peerPort:
                description: >-
                  A port of the pod on each node's address. Just before it replaces a pod, the
                  installer connects to the others, and gives way if too many are down.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                nullable: true
                type: integer
              pinnedRevision:
                description: >-
                  Run this earlier revision's pod and files, under a new number, instead of
                  following the template and its inputs.
                format: int32
                minimum: 1.0
                nullable: true
                type: integer
              probationSeconds:
                default: 600
                description: >-
                  How long after its rollout a revision that starts to fail is still rolled back
                  on every node.
                format: int32
                minimum: 0.0
                type: integer
              progressDeadlineSeconds:
                default: 300
                description: >-
                  How long the installer may take, and how long the new pod may take after the
                  old one's grace period.
                format: int32
                minimum: 1.0
                type: integer
              renderedVolumes:
                description: >-
                  The names of the template's configMap volumes in whose files the variables are
                  replaced too.
                items:
                  type: string
                type: array
              revisionHistoryLimit:
                default: 5
                description: >-
                  How many revisions to keep, beside those that nodes still need. Revisions that
                  never ran are dropped first, and stable ones last.
                format: int32
                maximum: 1000.0
                minimum: 1.0
                type: integer
              skipUnreachableNodes:
                description: >-
                  Nodes that the rollout goes on without while they are unreachable. Each catches
                  up when it returns.
                items:
                  type: string
                type: array
              startupMonitor:
                description: >-
                  Whether the node checks a new pod and falls back by itself, with no API server.
                  The default is true for a system-node-critical or system-cluster-critical pod.
                nullable: true
                type: boolean
              template:
                description: >-
                  The pod, as in a DaemonSet. Its configMap and secret volumes are copied with
                  each revision and mounted from the node's disk. It may refer to no other API object.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              unsupportedConfigOverrides:
                description: >-
                  For tests. installerErrorInjection takes failPropability and oomPropability,
                  each from 0 to 1.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              variables:
                description: >-
                  Values that differ from node to node. $(NAME) is replaced by the node's value
                  in any string of the template.
                items:
                  description: >-
                    A value that differs from node to node. It comes from byNode, or else fromNode,
                    or else the default.
                  properties:
                    byNode:
                      additionalProperties:
                        type: string
                      description: The values, by the names of their nodes.
                      type: object
                    default:
                      description: The value for any other node. Without one, such a node gets no revision.
                      nullable: true
                      type: string
                    fromNode:
                      description: "Where in the Node object the value is: in one field, label or annotation."
                      nullable: true
                      oneOf:
                      - required:
                        - field
                      - required:
                        - label
                      - required:
                        - annotation
                      properties:
                        annotation:
                          description: The annotation with this key.
                          type: string
                        field:
                          description: The node's name, or its first address of this type.
                          enum:
                          - Name
                          - InternalIP
                          - ExternalIP
                          - Hostname
                          - InternalDNS
                          - ExternalDNS
                          type: string
                        label:
                          description: The label with this key.
                          type: string
                      type: object
                    name:
                      description: $(NAME) stands for its value.
                      maxLength: 63
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 200
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              version:
                description: Copied to status.version once every node runs this spec.
                maxLength: 256
                nullable: true
                type: string
            required:
            - nodeSelector
            - template
            type: object
            x-kubernetes-validations:
            - message: manifestName cannot change, since two files would then name one pod
              rule: >-
                has(self.manifestName) == has(oldSelf.manifestName) && (!has(self.manifestName)
                || self.manifestName == oldSelf.manifestName)
          status:
            default:
              observedGeneration: -1
            description: Where the rollout stands.
            nullable: true
            properties:
              availableNodes:
                description: How many of them are reachable and have a Ready pod.
                format: int32
                nullable: true
                type: integer
              conditions:
                default: []
                description: >-
                  Available, Progressing and Degraded. Pinned appears while it is true, and so do
                  Reconciling and Stalled, which kstatus reads.
                items:
                  description: One fact about the rollout.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that it describes.
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      description: Why, in one word.
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      description: Which fact.
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              controllerLease:
                description: >-
                  The Lease of the controller that wrote this status, as namespace/name. It shows
                  whether one is still running.
                nullable: true
                type: string
              latestAvailableRevision:
                description: The newest complete revision.
                format: int32
                nullable: true
                type: integer
              nodeStatuses:
                default: []
                description: One entry for each node, by name.
                items:
                  description: Where one node stands. As in library-go, an absent number and 0 both mean none.
                  properties:
                    currentRevision:
                      description: The last revision that became Ready on the node.
                      format: int32
                      nullable: true
                      type: integer
                    keptManifest:
                      description: "Set when currentRevision needed no restart: the digest of the earlier manifest that the node still runs."
                      nullable: true
                      type: string
                    lastFailedCount:
                      description: How many attempts at that revision failed, fallbacks aside.
                      format: int32
                      nullable: true
                      type: integer
                    lastFailedReason:
                      description: How it last failed, in one word.
                      nullable: true
                      type: string
                    lastFailedRevision:
                      description: >-
                        The last revision that failed here. The failure fields stay after a later
                        success.
                      format: int32
                      nullable: true
                      type: integer
                    lastFailedRevisionErrors:
                      description: What the installer or the pod said.
                      items:
                        type: string
                      type: array
                    lastFailedTime:
                      description: When it last failed.
                      format: date-time
                      nullable: true
                      type: string
                    lastFallbackCount:
                      description: How many times the node fell back from that revision.
                      format: int32
                      nullable: true
                      type: integer
                    nextRetryTime:
                      description: When the next attempt starts, while the node backs off.
                      format: date-time
                      nullable: true
                      type: string
                    nodeName:
                      description: The node's name.
                      type: string
                    nodeUID:
                      description: The node's UID. A node rebuilt under the same name starts afresh.
                      nullable: true
                      type: string
                    notReady:
                      description: Set while the node is unreachable or has no Ready pod.
                      type: boolean
                    removing:
                      description: Set while the pod is being removed from a node that is no longer selected.
                      type: boolean
                    targetRevision:
                      description: >-
                        The revision that the node is moving to, while it holds a slot of
                        maxUnavailable.
                      format: int32
                      nullable: true
                      type: integer
                    waitingFor:
                      description: What the node is waiting for, in plain words.
                      nullable: true
                      type: string
                  required:
                  - nodeName
                  type: object
                type: array
              nodes:
                description: How many nodes are selected.
                format: int32
                nullable: true
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              packedNodeStatuses:
                description: |-
                  Above 2,000 nodes, the entries that record a failure and hold no message are here instead, a line each:
                  nodeName, nodeUID, currentRevision, targetRevision, lastFailedRevision, lastFailedTime, lastFailedReason,
                  lastFailedCount, lastFallbackCount and notReady, with "-" for an absent one, and then keptManifest if it is set.
                items:
                  type: string
                type: array
              revisionStatuses:
                description: What has become of the revisions that are kept, oldest first.
                items:
                  description: What has become of one revision.
                  properties:
                    nodeName:
                      description: The node on which it failed.
                      nullable: true
                      type: string
                    originalRevision:
                      description: "The first revision of the same release, if this one only repeats it: an undo, a revert or a forced restart."
                      format: int32
                      nullable: true
                      type: integer
                    phase:
                      description: "Pending: no node has run it. Canary: it has run, and has not passed its soak. Promoted: it has passed, so every node may get it. Stable: it has also reached every node. Failed: its pod has failed on a node, so no other healthy node gets it."
                      enum:
                      - Pending
                      - Canary
                      - Promoted
                      - Stable
                      - Failed
                      type: string
                    revision:
                      description: The revision's number.
                      format: int32
                      type: integer
                    sameAs:
                      description: The earlier revision whose pod and files it has, after an undo or a revert.
                      format: int32
                      nullable: true
                      type: integer
                    since:
                      description: When it entered that phase.
                      format: date-time
                      type: string
                    version:
                      description: The spec.version that it was made for.
                      nullable: true
                      type: string
                  required:
                  - phase
                  - revision
                  - since
                  type: object
                type: array
              stableRevision:
                description: >-
                  The newest revision that passed its soak and reached every node, and has not
                  failed since.
                format: int32
                nullable: true
                type: integer
              updatedNodes:
                description: How many of them are at the latest revision.
                format: int32
                nullable: true
                type: integer
              version:
                description: The spec.version of the last revision that every node ran.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: StaticPodSet
        type: object
        x-kubernetes-validations:
        - message: a set's name is used as a label, so it may have at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: v1
kind: Namespace
metadata:
  labels:
    pod-security.kubernetes.io/enforce: privileged
  name: staticpod-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: installer-controller
  namespace: staticpod-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: installer-controller:staticpod-system
rules:
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: installer-controller:staticpod-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: installer-controller:staticpod-system
subjects:
- kind: ServiceAccount
  name: installer-controller
  namespace: staticpod-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: installer-controller
  namespace: staticpod-system
rules:
- apiGroups:
  - staticpod.dev
  resources:
  - staticpodsets
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - staticpod.dev
  resources:
  - staticpodsets/status
  verbs:
  - patch
- apiGroups:
  - ""
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
  - create
  - update
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - list
  - create
- apiGroups:
  - ""
  resources:
  - serviceaccounts
  verbs:
  - create
  - patch
- apiGroups:
  - rbac.authorization.k8s.io
  resources:
  - roles
  - rolebindings
  verbs:
  - create
  - patch
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - list
  - watch
  - create
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: installer-controller
  namespace: staticpod-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: installer-controller
subjects:
- kind: ServiceAccount
  name: installer-controller
  namespace: staticpod-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: installer-controller
  namespace: staticpod-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: installer-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: installer-controller
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: installer-controller
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - args:
        - --listen=0.0.0.0:8080
        - --lock-dir=/run/leader
        command:
        - installer-controller
        - run
        env:
        - name: OPERATOR_IMAGE
          value: staticpod-installer:0.1.0
        - name: POD_UID
          valueFrom:
            fieldRef:
              fieldPath: metadata.uid
        image: staticpod-installer:0.1.0
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 10
          timeoutSeconds: 5
        name: controller
        ports:
        - containerPort: 8080
          name: http
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 2
          timeoutSeconds: 5
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 10m
            memory: 32Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /run/leader
          name: leader
      priorityClassName: system-cluster-critical
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: installer-controller
      tolerations:
      - effect: NoSchedule
        key: node-role.kubernetes.io/control-plane
        operator: Exists
      - effect: NoSchedule
        key: node-role.kubernetes.io/master
        operator: Exists
      volumes:
      - emptyDir: {}
        name: leader
