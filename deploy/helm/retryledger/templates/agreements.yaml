{{- if .Values.agreements -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "retryledger.name" . }}-agreements
  labels: {{- include "retryledger.serverLabels" . | nindent 4 }}
data: {{- toYaml .Values.agreements | nindent 2 }}
{{- end }}
