apiVersion: v2
name: leat
description: Leat beside Knative, or in place of Knative Eventing
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
