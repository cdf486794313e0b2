apiVersion: v2
name: belay
description: Aborts migrations, drains and backups in Harvester, KubeVirt and Longhorn, fails dead nodes over, and says what is stuck
version: 0.1.0
appVersion: dev
kubeVersion: ">=1.28.0-0"
home: https://github.com/belay-k8s/belay
