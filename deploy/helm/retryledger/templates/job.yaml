{{- /* A hook runs before the release's other objects exist, so it uses none of them. */ -}}
{{- $database := ternary .Values.database .Values.database.owner (empty .Values.database.owner.secret) -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "retryledger.name" . }}-migrate
  labels: {{- include "retryledger.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A job that failed stays, with its log, until the next try.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  activeDeadlineSeconds: {{ int .Values.job.deadlineSeconds }}
  template:
    metadata:
      labels:
        {{- include "retryledger.labels" . | nindent 8 }}
        app.kubernetes.io/component: migrate
      {{- with .Values.job.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      {{- include "retryledger.pod" . | nindent 6 }}
      initContainers:
        - name: migrate
          args:
            - migrate
            - --db-url-file=/etc/retryledger/database/url
          {{- include "retryledger.container" . | nindent 10 }}
      containers:
        - name: first-token
          args:
            - token
            - create
            - --role=operator
            - --from-file=/etc/retryledger/first-token/token
            - --db-url-file=/etc/retryledger/database/url
            - --
            - {{ quote .Values.firstToken.name }}
          {{- include "retryledger.container" . | nindent 10 }}
            {{- include "retryledger.mount" "first-token" | nindent 12 }}
      volumes:
        {{- include "retryledger.secretVolume" (list "database" $database "url") | nindent 8 }}
        {{- include "retryledger.secretVolume" (list "first-token" .Values.firstToken "token") | nindent 8 }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
