{{/* A container that serves the scripts. The shell is there because httpd as process 1 ignores SIGTERM. */}}
{{- define "server" -}}
image: {{ .Values.image }}
command: [sh, -c, "trap exit TERM; httpd -f -h /www & wait"]
ports: [{containerPort: 80}]
{{- end }}
