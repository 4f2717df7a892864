# brokers: the Brokers of the class Leat with their Triggers, and Leat's own kinds.
# eventing: every Eventing kind that Leat has. Knative's own controllers must not run then.
serves: brokers
# The namespaces to serve. With none, Leat serves all.
namespaces: []

# Build the image from the Dockerfile, and push it where the cluster can pull it.
image:
  repository: leat
  # The chart's appVersion unless given.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where events are kept: sled, memory, kafka, nats or rabbitmq. Several replicas need one of the last three.
channel: sled
replicas: 1
kafkaBootstrap: ""
# A Secret in Leat's namespace whose entries become variables, such as LEAT_NATS_URL or LEAT_RABBITMQ_URL.
envSecret: ""
# NAMESPACE=NAME, for each topic, group, stream, subject or queue on that server which a namespace may name.
grants: []
# More flags for `leat serve`.
extraArgs: []

# The volume for sled. It stays when the chart is uninstalled.
persistence:
  size: 20Gi
  storageClass: ""
  # What all channels together may take. Keep it below the size.
  quota: 16GiB

# The seconds for which a replica goes on serving after it is told to stop, while the Service turns away from it.
shutdownDelay: 10
clusterDomain: cluster.local

# Lets `leat status --cluster` and the like reach Leat through the API server.
operations:
  enabled: true

# Lets Leat ask for service accounts' tokens. A destination with an audience and an ApiServerSource need that.
tokens:
  enabled: true

serviceMonitor:
  enabled: false
  labels: {}

resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
podAnnotations: {}
