# `sandyard serve` on the kubernetes provider. Apply deploy/kubernetes.yaml first, and change each line that is marked
# CHANGE. See docs/reference/deploying.md.
#
# The server has a namespace of its own. Its account may create pods only among the sandboxes, and so cannot mount the
# server's volume or read the ingress's certificate.
apiVersion: v1
kind: Namespace
metadata:
  name: sandyard-server
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: server
  namespace: sandyard-server
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandyard-server
  namespace: sandyard
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sandyard
subjects:
  - kind: ServiceAccount
    name: server
    namespace: sandyard-server
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: server
  namespace: sandyard-server
data:
  sandyard.toml: |
    provider = "kubernetes"
    image = "python:3.12-slim"

    # Because this is set, a sandbox is refused if the cluster does not enforce network policies.
    [network]
    allow = []

    [providers.kubernetes]
    namespace = "sandyard"
    # A pod's deadline is fixed when it starts, and no later timeout can pass it. Keep this more than an hour above
    # server.max_ttl. The difference is how long a client can go on asking for the longest timeout.
    lifetime = "7d"

    [server]
    domain = "sandyard.example.com"  # CHANGE
    max_ttl = "1d"
    max_sandboxes = 200
    drain_timeout = "30s"  # Keep this below terminationGracePeriodSeconds.
---
# This holds the keys, the sandboxes' tokens, snapshots and the files of paused sandboxes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: state
  namespace: sandyard-server
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
  namespace: sandyard-server
spec:
  # Only one server can use a state folder, so the old pod must stop before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: sandyard-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sandyard-server
    spec:
      serviceAccountName: server
      # A service whose name starts with "sandyard" would add variables that Sandyard reads as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 7600
        runAsGroup: 7600
        fsGroup: 7600
        # Otherwise each start would change the modes of all stored files.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: registry.example.com/sandyard-server:1  # CHANGE
          # The server prints only a new admin key on stdout, which must not reach the pod's log.
          command: [sh, -c, exec sandyard serve --host 0.0.0.0 --behind-tls-proxy >/dev/null]
          ports:
            - name: http
              containerPort: 7600
          # The server answers only once it has found its sandboxes again.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/sandyard}
            - {name: settings, mountPath: /etc/sandyard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: state}
        - name: settings
          configMap: {name: server}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: server
  namespace: sandyard-server
spec:
  selector:
    app.kubernetes.io/name: sandyard-server
  ports:
    - {name: http, port: 7600, targetPort: http}
---
# The controller must pass WebSockets, long streams and large uploads, without buffering them.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: server
  namespace: sandyard-server
spec:
  tls:
    - hosts: [sandyard.example.com, "*.sandyard.example.com"]  # CHANGE
      secretName: server-tls
  rules:
    - host: sandyard.example.com  # CHANGE
      http: &to-the-server
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: server, port: {name: http}}
    # This rule is needed only to reach the sandboxes' ports by their host names.
    - host: "*.sandyard.example.com"  # CHANGE
      http: *to-the-server
---
# Only the ingress controller may connect to the server. That also keeps out sandboxes that have `network.direct`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: server
  namespace: sandyard-server
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: ingress  # CHANGE to the namespace of your ingress controller.
      ports:
        - port: 7600
