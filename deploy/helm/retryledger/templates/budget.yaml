{{- if .Values.disruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "retryledger.name" . }}
  labels: {{- include "retryledger.serverLabels" . | nindent 4 }}
spec:
  maxUnavailable: {{ int .Values.disruptionBudget.maxUnavailable }}
  # Every server is unready while the database is down, and that should hold up no node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "retryledger.serverLabels" . | nindent 6 }}
{{- end }}
