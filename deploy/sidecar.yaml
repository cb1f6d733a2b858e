# The service payments behind the proxy, with the ledger from the chart's release retryledger.
# Replace both images. The secret payments-ledger holds the service's token as `token`, the
# ledger's authority as `ca.crt`, and a client certificate as `tls.crt` and `tls.key`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: payments
spec:
  replicas: 2
  selector:
    matchLabels: {app: payments}
  template:
    metadata:
      labels: {app: payments, installation: retryledger}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The drain, the proxy's --stop-timeout of 60 s, and time for the service to stop.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # Kubernetes stops a restartable init container last. That must be the service: if it
      # stopped before the proxy, the requests under way would end uncertain.
      initContainers:
        - name: payments
          image: registry.example/payments:v1
          restartPolicy: Always
          # On loopback, so that no caller can go round the proxy.
          args: [--listen=127.0.0.1:3000]
          # The service's own health check, which passes through the proxy.
          readinessProbe:
            httpGet: {path: /health, port: 8080}
      containers:
        - name: proxy
          image: registry.example/retryledger:v1.0.0
          args: [proxy]
          env:
            - {name: RETRYLEDGER_LISTEN, value: ":8080"}
            - {name: RETRYLEDGER_METRICS, value: ":9090"}
            - {name: RETRYLEDGER_UPSTREAM, value: "http://127.0.0.1:3000"}
            - {name: RETRYLEDGER_AS, value: payments}
            # Whatever authenticates must set this header, and be all that can reach the port.
            - {name: RETRYLEDGER_SCOPE_HEADER, value: X-Account}
            - {name: RETRYLEDGER_DRAIN, value: 10s}
            - {name: RETRYLEDGER_LOG_FORMAT, value: json}
            - {name: RETRYLEDGER_SERVER, value: "retryledger-servers.default.svc:7411"}
            - {name: RETRYLEDGER_TOKEN_FILE, value: /etc/retryledger/token}
            - {name: RETRYLEDGER_TLS_CA, value: /etc/retryledger/ca.crt}
            - {name: RETRYLEDGER_TLS_CERT, value: /etc/retryledger/tls.crt}
            - {name: RETRYLEDGER_TLS_KEY, value: /etc/retryledger/tls.key}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 320Mi}
            limits: {memory: 320Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ledger, mountPath: /etc/retryledger, readOnly: true}
            - {name: spool, mountPath: /tmp}
      volumes:
        - name: ledger
          secret: {secretName: payments-ledger, defaultMode: 0440}
        # Large bodies wait here, 4 GiB of them at most.
        - name: spool
          emptyDir: {sizeLimit: 5Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: payments
spec:
  selector: {app: payments}
  ports:
    - {name: http, port: 80, targetPort: http}
