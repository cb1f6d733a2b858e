# Every secret that is named here must exist in the release's namespace before the install.

image:
  # Required: where you pushed the archive from `make image`, and its tag or its digest.
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 3

database:
  # Required: the secret with the servers' postgres:// URL.
  secret: ""
  key: url
  # The secret with the URL of the tables' owner, if the servers' role may not change the schema. Only the job gets it.
  owner:
    secret: ""
    key: url

firstToken:
  # Required: the secret with an operator's token, from `openssl rand -hex 32`.
  secret: ""
  key: token
  name: first-operator

tls:
  # Required: a secret with tls.crt and tls.key. The certificate must name both services.
  secret: ""
  # A secret with the authorities that client certificates must come from.
  clientCA:
    secret: ""
    key: ca.crt
  # Serve without TLS, where a mesh encrypts. Tokens are still required.
  disabled: false

# The text of agreement files, by any name. Servers register the steps that are missing, and change none.
agreements: {}

# How long a stopping server goes on serving, while it is taken out of the service.
drainSeconds: 10
# The SDK looks its servers up at most every 30 s, so a rollout must not replace them faster.
minReadySeconds: 30

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# A server stays under 256 MB with up to 1,000 clients. Give memory in Mi or Gi.
resources:
  requests:
    cpu: 250m
    memory: 320Mi
  limits:
    memory: 320Mi

metrics:
  # The pods' label `installation`, by which alerts are grouped. Default: the release's name.
  installation: ""
  # The prometheus.io annotations, on each server's pod.
  annotations: true
  # Needs the Prometheus operator.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  # The next two serve every installation, so turn them on in one release only.
  # The alerts, as a PrometheusRule. Needs the Prometheus operator.
  rules:
    enabled: false
    labels: {}
  # The dashboard, in a ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

log:
  format: json
  level: info

job:
  # A migration waits for the database's older transactions, and builds indexes.
  deadlineSeconds: 3600
  # For a mesh, whose sidecar may need turning off here.
  podAnnotations: {}

podAnnotations: {}
podLabels: {}
affinity: {}
# By default, servers prefer different nodes and zones.
topologySpreadConstraints: []

# The rest applies to the servers and to the job.
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
env: []
# For such files as the database's certificate authority.
volumes: []
volumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
