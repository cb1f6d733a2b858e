# One address, for commands and the pages.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "retryledger.name" . }}
  labels: {{- include "retryledger.serverLabels" . | nindent 4 }}
spec:
  selector: {{- include "retryledger.serverLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7411, targetPort: grpc, appProtocol: {{ ternary "grpc" "tls" .Values.tls.disabled }}}
    - {name: http, port: 7412, targetPort: http, appProtocol: {{ ternary "http" "https" .Values.tls.disabled }}}
---
# Every server's address, for the SDK and the proxy, which spread their calls and check each server's health.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "retryledger.name" . }}-servers
  labels: {{- include "retryledger.serverLabels" . | nindent 4 }}
spec:
  clusterIP: None
  # An outage of the database must not empty the name, or clients would be slow to come back.
  publishNotReadyAddresses: true
  selector: {{- include "retryledger.serverLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7411, targetPort: grpc, appProtocol: {{ ternary "grpc" "tls" .Values.tls.disabled }}}
