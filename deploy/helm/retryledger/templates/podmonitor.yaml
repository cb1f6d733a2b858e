{{- if .Values.metrics.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "retryledger.name" . }}
  labels: {{- merge (include "retryledger.serverLabels" . | fromYaml) (default dict .Values.metrics.podMonitor.labels) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  podTargetLabels: [installation]
  selector:
    matchLabels: {{- include "retryledger.serverLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.metrics.podMonitor.interval }}
{{- end }}
